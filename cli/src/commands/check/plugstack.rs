//! Whether `plugstack.conf` loads the plugin, in the right build and the right place.

use std::path::{Path, PathBuf};

use gres_mapper::text::printable;
use gres_mapper::{Error, SiteDefault, SiteSettings, SlurmVersion};
use node_probe::{SlurmFiles, read_text};
use slurm_conf::{MAX_CONF_BYTES, PlugstackLine, plugstack_lines, rejected_line};

use super::Report;
use crate::elf::Elf;
use crate::machine;
use crate::output::finding::Finding;

const DROP_INS: &str = "/etc/slurm/plugstack.conf.d/*.conf";
const MAX_FILES: usize = 1024;
/// Where Slurm looks for a plugin that is named without a directory, in the usual builds.
const PLUGIN_DIRECTORIES: &str = "/usr/local/lib/slurm:/usr/lib64/slurm:/usr/lib/x86_64-linux-gnu/slurm-wlm:/usr/lib/aarch64-linux-gnu/slurm-wlm";

struct Plugin {
    place: String,
    path: String,
    arguments: Vec<String>,
}

impl Plugin {
    fn is_named(&self, name: &str) -> bool {
        self.path
            .rsplit('/')
            .next()
            .unwrap_or("")
            .replace('-', "_")
            .contains(name)
    }
}

fn main_file(files: &SlurmFiles) -> PathBuf {
    Path::new(&files.directory).join(files.slurm.plugstack.as_deref().unwrap_or("plugstack.conf"))
}

/// The `default=` on this machine's line for the plugin, if there is such a line.
pub fn site_default(files: &SlurmFiles) -> Option<SiteDefault> {
    let mut plugins = Vec::new();
    read(&main_file(files), &mut plugins, &mut Vec::new()).ok()?;
    let ours = plugins.iter().find(|plugin| plugin.is_named("gpu_remap"))?;
    Some(SiteSettings::parse(&ours.arguments).default)
}

/// `agrees` says whether another `gres.conf` lists the GPUs as Slurm's does.
/// Returns the default in force, if the plugin is loaded.
pub(super) fn check(
    files: &SlurmFiles,
    agrees: &dyn Fn(&str) -> Result<bool, Error>,
    report: &mut Report,
) -> Option<SiteDefault> {
    let main = main_file(files);
    let mut plugins = Vec::new();
    if let Err(finding) = read(&main, &mut plugins, &mut Vec::new()) {
        report.findings.push(finding);
        return None;
    }
    let Some(at) = plugins
        .iter()
        .position(|plugin| plugin.is_named("gpu_remap"))
    else {
        match unused_drop_in(&main) {
            Some(finding) => report.findings.push(finding),
            None => report
                .notes
                .push(format!("{} does not load gpu-remap", main.display())),
        }
        return None;
    };
    let ours = &plugins[at];
    let of_build = version(ours, files);
    // A plugin that was checked against this Slurm takes slurmd's own list of GPUs.
    let reads_gres_conf = of_build
        .as_ref()
        .is_some_and(|finding| finding.check == "plugin-unchecked");
    report.findings.extend(of_build);
    let settings = SiteSettings::parse(&ours.arguments);
    for wrong in &settings.wrong {
        let evidence = format!("{}: {}", ours.place, wrong.cause);
        report
            .findings
            .push(Finding::new("plugstack", evidence, wrong.remedy));
    }
    let is_another_file =
        |path: &&str| Path::new(path) != Path::new(&files.directory).join("gres.conf");
    if let Some(path) = settings.gres_conf.as_deref().filter(is_another_file) {
        if reads_gres_conf {
            report
                .findings
                .extend(other_gres_conf(ours, path, agrees(path)));
        }
    }
    if let Some(again) = plugins[at + 1..]
        .iter()
        .find(|plugin| plugin.is_named("gpu_remap"))
    {
        let evidence = format!(
            "{} and {} both load gpu-remap, and only the first line counts",
            ours.place, again.place
        );
        report.findings.push(Finding::new(
            "plugstack",
            evidence,
            "remove one of the lines",
        ));
    }
    if let Some(pyxis) = plugins[at + 1..]
        .iter()
        .find(|plugin| plugin.is_named("pyxis"))
    {
        report.findings.push(Finding::new(
            "plugin-order",
            format!(
                "{}: pyxis runs after gpu-remap, and rewrites the task's environment",
                pyxis.place
            ),
            format!("move the line at {} below that of pyxis", ours.place),
        ));
    }
    Some(settings.default)
}

/// For the file in `gres_conf=`, given whether it lists the GPUs as Slurm's own file does.
fn other_gres_conf(plugin: &Plugin, path: &str, agrees: Result<bool, Error>) -> Option<Finding> {
    let cause = match agrees {
        Ok(true) => return None,
        Ok(false) => format!(
            "{} does not list the GPUs as Slurm's gres.conf does",
            printable(path)
        ),
        Err(error) => error.to_string(),
    };
    let evidence = format!("{}: the plugin can map no step: {cause}", plugin.place);
    Some(Finding::new(
        "plugstack",
        evidence,
        "remove gres_conf= from that line",
    ))
}

pub(super) fn plugin_directories(files: &SlurmFiles) -> impl Iterator<Item = &Path> {
    let directories = files
        .slurm
        .plugin_dir
        .as_deref()
        .unwrap_or(PLUGIN_DIRECTORIES);
    directories.split(':').map(Path::new)
}

/// Slurm reads the files in `plugstack.conf.d` only if `main` includes them.
fn unused_drop_in(main: &Path) -> Option<Finding> {
    let mut plugins = Vec::new();
    for file in glob::glob(DROP_INS).ok()?.flatten() {
        let _ = read(&file, &mut plugins, &mut Vec::new());
    }
    let ours = plugins.iter().find(|plugin| plugin.is_named("gpu_remap"))?;
    Some(Finding::new(
        "plugstack",
        format!(
            "{} would load gpu-remap, but {} does not include it",
            ours.place,
            main.display()
        ),
        format!(
            "echo 'include {DROP_INS}' >>{}  # if configless, to the controller's, and then: scontrol reconfigure",
            main.display()
        ),
    ))
}

/// Adds the plugins of one file and those that it includes, in the order that Slurm runs them.
fn read(file: &Path, plugins: &mut Vec<Plugin>, seen: &mut Vec<PathBuf>) -> Result<(), Finding> {
    let unreadable = |cause: String| Finding::cannot_tell("plugstack", cause, "fix that file");
    if seen.iter().any(|earlier| earlier == file) || seen.len() == MAX_FILES {
        return Err(unreadable(format!(
            "{} is included twice, or is one of over {MAX_FILES} files",
            file.display()
        )));
    }
    seen.push(file.to_owned());
    let text = match read_text(file, MAX_CONF_BYTES) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        text => {
            text.map_err(|error| unreadable(format!("cannot read {}: {error}", file.display())))?
        }
    };
    if let Some((number, fault)) = rejected_line(&text) {
        return Err(Finding::new(
            "plugstack",
            format!(
                "{}:{number}: Slurm cannot use this line, which has {fault}",
                file.display()
            ),
            "type it again with plain spaces, and save the file with Unix line ends and no byte-order mark",
        ));
    }
    for line in plugstack_lines(&text) {
        match line {
            PlugstackLine::Include(pattern) => {
                let pattern = file.with_file_name("").join(pattern);
                let Ok(found) = glob::glob(&pattern.to_string_lossy()) else {
                    continue;
                };
                for included in found.flatten() {
                    read(&included, plugins, seen)?;
                }
            }
            PlugstackLine::Plugin {
                number,
                path,
                arguments,
            } => {
                plugins.push(Plugin {
                    place: format!("{}:{number}", file.display()),
                    path,
                    arguments,
                });
            }
        }
    }
    Ok(())
}

fn version(plugin: &Plugin, files: &SlurmFiles) -> Option<Finding> {
    const NAME: &str = "plugin-version";
    let path = plugin_directories(files)
        .map(|directory| directory.join(&plugin.path))
        .find(|path| path.exists());
    let read = Elf::read(&path.unwrap_or(plugin.path.clone().into()))
        .and_then(|elf| Ok((elf.number("plugin_version")?, elf)));
    let ([_, major, minor, micro], elf) = match read {
        Ok((number, elf)) => (number.to_be_bytes(), elf),
        Err(cause) => {
            return Some(Finding::new(
                NAME,
                format!("{}: {cause}", plugin.place),
                "install the plugin there",
            ));
        }
    };
    let built = SlurmVersion::new(major, minor, micro);
    let Some(slurm) = machine::slurm_version() else {
        return Some(Finding::cannot_tell(
            NAME,
            "'srun -V' gives no version",
            "put Slurm's commands on PATH",
        ));
    };
    if slurm.release() != built.release() {
        let evidence = format!(
            "{}: the plugin was built for Slurm {built}, and {slurm} will not load it",
            plugin.place
        );
        let remedy = format!("rebuild it against the headers of Slurm {slurm}, and install it");
        return Some(Finding::new(NAME, evidence, remedy));
    }
    if elf.number("gpu_remap_is_checked") != Ok(0) {
        return None;
    }
    Some(Finding::new(
        "plugin-unchecked",
        format!(
            "{}: the plugin was not checked against Slurm {built}, so by-rank and per-task lift \
             no binding, and cpus moves no task",
            plugin.place
        ),
        "rebuild it with 'make SLURM_SOURCE=DIR', where DIR is this Slurm's configured source, and install it",
    ))
}
