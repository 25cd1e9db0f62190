# Builds from the tarball of `make dist`, with no network, for the Slurm whose headers are installed.
%global build_id $Format:%ct.g%h$
%global debug_package %{nil}
%global _build_id_links none
# The package of version 0.2 had the site's line in this file.
%global drop_in %{_sysconfdir}/slurm/plugstack.conf.d/zz-gpu-remap.conf
%global saved_drop_in %{_localstatedir}/lib/rpm-state/%{name}.conf

Name:           gpu-remap
Version:        0.3.0
Source0:        %{name}-%{version}.tar.gz
# As in "24.11 24.12 42". A source rpm can be made where there are no headers.
%{!?slurm_releases:%global slurm_releases %(tar -xzOf %{SOURCE0} %{name}-%{version}/packaging/slurm-release | bash 2>/dev/null || echo 0 0 0)}
%global slurm %(echo %{slurm_releases} | cut -d' ' -f1)
%global libslurm %(echo %{slurm_releases} | cut -d' ' -f3)
Release:        %{build_id}.slurm%{slurm}%{?dist}
Summary:        Give every task of a Slurm job its right GPUs
# The source is MIT. The plugin is built against Slurm's headers. THIRD-PARTY.yaml has the terms of each crate.
License:        MIT AND GPL-2.0-or-later

BuildRequires:  cargo >= 1.85
BuildRequires:  clang-devel
BuildRequires:  gcc
BuildRequires:  make
# Slurm's packages go by several names, such as slurm and slurm-ohpc.
BuildRequires:  %{_includedir}/slurm/spank.h
Requires:       libslurm.so.%{libslurm}()(64bit)

%description
A SPANK plugin for Slurm %{slurm}, and the gpu-remap command. To turn the plugin
on, add the line in %{_datadir}/%{name}/%{name}.conf to plugstack.conf.

%prep
%autosetup

%build
%make_build

%install
packaging/stage %{buildroot} %{_libdir} %{slurm}
rm %{buildroot}%{_docdir}/%{name}/copyright %{buildroot}%{_docdir}/%{name}/THIRD-PARTY.yaml

%check
%{buildroot}%{_bindir}/%{name} explain | grep -q 'Stock Slurm loses GPU 1'

# An upgrade erases the files that only the old package had. The site keeps its line.
%pre
if [ "$1" -gt 1 ] && [ -e %{drop_in} ]; then
    mkdir -p %{_localstatedir}/lib/rpm-state
    cp -p %{drop_in} %{saved_drop_in}
fi

%triggerpostun -- %{name}
if [ -e %{saved_drop_in} ]; then
    if [ ! -e %{drop_in} ]; then
        mkdir -p "$(dirname %{drop_in})"
        cp -p %{saved_drop_in} %{drop_in} && rm -f %{drop_in}.rpmsave
    fi
    rm -f %{saved_drop_in}
fi

%files
%license LICENSE THIRD-PARTY.yaml
%doc %{_docdir}/%{name}
%{_bindir}/%{name}
%{_libdir}/slurm/gpu_remap.so
%{_datadir}/%{name}
%{_datadir}/bash-completion/completions/%{name}
%{_datadir}/fish/vendor_completions.d/%{name}.fish
%{_datadir}/zsh/site-functions/_%{name}
%{_mandir}/man1/%{name}*.1*

%changelog
* Sat Jan 02 2027 The gpu-remap developers - 0.3.0
- See CHANGELOG.md.
