# Builds from the tarball of `make dist`, with no network, for the Slurm whose headers are installed.
%global build_id $Format:%ct.g%h$
%global debug_package %{nil}
%global _build_id_links none

Name:           gpu-remap
Version:        0.2.0
Source0:        %{name}-%{version}.tar.gz
# As in "24.11 24.12 42". A source rpm can be made where there are no headers.
%{!?slurm_releases:%global slurm_releases %(tar -xzOf %{SOURCE0} %{name}-%{version}/packaging/slurm-release | bash 2>/dev/null || echo 0 0 0)}
%global slurm %(echo %{slurm_releases} | cut -d' ' -f1)
%global libslurm %(echo %{slurm_releases} | cut -d' ' -f3)
Release:        %{build_id}.slurm%{slurm}%{?dist}
Summary:        Give every task of a Slurm job its right GPUs
License:        MIT AND GPL-2.0-or-later

BuildRequires:  cargo >= 1.85, clang-devel, gcc, make
# Slurm's packages go by several names, such as slurm and slurm-ohpc.
BuildRequires:  /usr/include/slurm/spank.h
Requires:       libslurm.so.%{libslurm}()(64bit)

%description
A SPANK plugin for Slurm %{slurm}, and the gpu-remap command.

%prep
%setup -q

%build
make

%install
packaging/stage %{buildroot} /usr/lib64

%files
%config(noreplace) /etc/slurm/plugstack.conf.d/zz-gpu-remap.conf
/usr/bin/gpu-remap
/usr/lib64/slurm/gpu_remap.so
/usr/share/bash-completion/completions/gpu-remap
/usr/share/fish/vendor_completions.d/gpu-remap.fish
/usr/share/zsh/site-functions/_gpu-remap
/usr/share/gpu-remap
/usr/share/man/man1/gpu-remap*
%doc /usr/share/doc/gpu-remap
