//! `gpu-remap selftest`: our model of the drivers and runtimes, beside this machine's real ones. It needs no Slurm.

use std::process::{Command, Stdio};
use std::time::Instant;

use gres_mapper::Selector;
use serde_json::Value;

use crate::machine::NO_GPU;
use crate::output::{Page, Tone, listed, quoted};
use crate::verdict::{Failure, Verdict};

const DRIVERS_FILES: [&str; 3] = [
    "/proc/driver/nvidia/gpus/*/information",
    "/sys/class/kfd/kfd/topology/nodes/*/properties",
    "/sys/class/drm/renderD*/device/vendor",
];

/// Variables, with their values.
type Setting = Vec<(&'static str, String)>;

pub fn run() -> Verdict {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let heading = format!(
        "gpu-remap {} on Linux {}, {}",
        super::VERSION,
        kernel.trim(),
        std::env::consts::ARCH
    );
    say(Tone::Heading, &heading)?;
    // The runtime would wake the GPUs, so their files are timed first.
    for pattern in DRIVERS_FILES {
        for path in glob::glob(pattern).into_iter().flatten().flatten() {
            say(
                Tone::Plain,
                &format!("     {}: {}", path.display(), time_to_read(&path)),
            )?;
        }
    }

    let shown =
        show(&Setting::new()).map_err(|cause| Failure::found(cause, "please report this"))?;
    let gpus = shown["gpus"].as_array().map_or(&[][..], Vec::as_slice);
    let Some(last) = gpus.last() else {
        return Err(Failure::found(
            format!("{NO_GPU} that this process may open"),
            "run this on a GPU, as with srun --gpus=2",
        ));
    };
    let runtime = &shown["runtime"];
    let mut results = vec![compare(&Setting::new())?];
    if runtime["error"].is_null() {
        if let Some(agrees) = (runtime["name"] == "CUDA")
            .then(|| agrees_with_nvidia_smi(gpus))
            .flatten()
        {
            results.push(report(
                agrees,
                "the driver's files name the same GPUs as nvidia-smi",
            )?);
        }
        for setting in settings(runtime["name"].as_str(), gpus.len(), last["uuid"].as_str()) {
            results.push(compare(&setting)?);
        }
    }
    let agreeing = results.iter().filter(|agrees| **agrees).count();
    say(
        Tone::Heading,
        &format!("{agreeing} of {} checks agree", results.len()),
    )?;
    Ok(agreeing == results.len())
}

/// Each way in which people and programs write the runtime's variables.
fn settings(runtime: Option<&str>, count: usize, uuid: Option<&str>) -> Vec<Setting> {
    let backwards = listed((0..count).rev());
    let last = count - 1;
    let mut lists = vec![
        String::new(),
        "0".to_owned(),
        last.to_string(),
        backwards.clone(),
    ];
    lists.extend([format!("0,{count}"), format!("{count},0")]);
    let each =
        |lists: &[String], name: Selector, beside: &[(&'static str, &str)]| -> Vec<Setting> {
            let setting = |list: &String| {
                let others = beside
                    .iter()
                    .map(|(name, value)| (*name, (*value).to_owned()));
                others.chain([(name.name(), list.clone())]).collect()
            };
            lists.iter().map(setting).collect()
        };
    if runtime == Some("Level Zero") {
        // It crashes on a mask that selects nothing. A number for a tile may be beyond the whole GPUs.
        let flat = [("ZE_FLAT_DEVICE_HIERARCHY", "FLAT")];
        let composite = [("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")];
        let for_cards = [String::new(), "0".to_owned(), "0.0".to_owned(), backwards];
        return [
            each(&lists, Selector::LevelZero, &flat),
            each(&for_cards, Selector::LevelZero, &composite),
        ]
        .concat();
    }
    lists.push(count.to_string());
    lists.extend(["-1", "NoDevFiles", "0,0", "0,", " 0"].map(str::to_owned));
    lists.push(format!("0,-1,{last}"));
    lists.extend(
        uuid.into_iter()
            .flat_map(|uuid| [uuid.to_owned(), uuid.chars().take(12).collect()]),
    );
    if runtime == Some("CUDA") {
        lists.extend(["0 1", "0x1", "0,GPU-0"].map(str::to_owned));
        return each(
            &lists,
            Selector::Cuda,
            &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")],
        );
    }
    let stacked = [String::new(), "0".to_owned(), count.to_string()];
    [
        each(&lists, Selector::Rocr, &[]),
        each(
            &stacked,
            Selector::Hip,
            &[(Selector::Rocr.name(), &backwards)],
        ),
        each(
            &stacked,
            Selector::Cuda,
            &[(Selector::Rocr.name(), &backwards)],
        ),
        each(
            &stacked[2..],
            Selector::Cuda,
            &[(Selector::Hip.name(), "0")],
        ),
    ]
    .concat()
}

/// A runtime reads its variables once, so each setting takes a new process. It runs as on a workstation.
fn show(setting: &Setting) -> Result<Value, String> {
    let failed = |error: std::io::Error| format!("cannot run gpu-remap again: {error}");
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    for (name, _) in std::env::vars_os() {
        let is_selector = Selector::ALL.iter().any(|selector| name == selector.name());
        if is_selector
            || name.to_string_lossy().contains("SLURM")
            || name == "CUDA_MPS_PIPE_DIRECTORY"
        {
            command.env_remove(name);
        }
    }
    command
        .args(["show", "--runtime", "--json"])
        .envs(setting.clone())
        .stdin(Stdio::null());
    let output = command.output().map_err(failed)?;
    let last_line = output
        .stdout
        .trim_ascii()
        .rsplit(|byte| *byte == b'\n')
        .next();
    serde_json::from_slice(last_line.unwrap_or_default()).map_err(|_| {
        format!(
            "'gpu-remap show --runtime' ended with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )
    })
}

fn compare(setting: &Setting) -> Verdict {
    let assignments: Vec<String> = setting
        .iter()
        .map(|(name, value)| format!("{name}={}", quoted(value)))
        .collect();
    let name = if setting.is_empty() {
        "no variable".to_owned()
    } else {
        assignments.join(" ")
    };
    let shown = match show(setting) {
        Ok(shown) => shown,
        Err(cause) => return report(false, &format!("{name}: {cause}")),
    };
    let runtime = &shown["runtime"];
    let predicted = &runtime["predicted"];
    let (agrees, seen) = match runtime["error"].as_str() {
        Some(error) => (false, error.to_owned()),
        None => (
            runtime["agrees"] == true,
            format!(
                "{} lists {}",
                runtime["name"].as_str().unwrap_or(""),
                runtime["devices"]
            ),
        ),
    };
    if agrees {
        return report(true, &format!("{name}: {seen}"));
    }
    report(false, &format!("{name}: {seen}; predicted {predicted}"))
}

/// `None` where that program is not installed.
fn agrees_with_nvidia_smi(gpus: &[Value]) -> Option<bool> {
    let mut query = Command::new("nvidia-smi");
    let output = query
        .args(["--query-gpu=pci.bus_id,uuid", "--format=csv,noheader"])
        .output()
        .ok()?;
    let text = String::from_utf8_lossy(&output.stdout).to_lowercase();
    let is_listed = |gpu: &Value| {
        let fact = |name: &str| gpu[name].as_str().unwrap_or("").to_lowercase();
        // It gives a PCI domain eight digits, and never a MIG instance's UUID.
        let uuid = Some(fact("uuid")).filter(|uuid| uuid.starts_with("gpu-"));
        text.contains(&format!("{}, {}", fact("pci"), uuid.unwrap_or_default()))
    };
    Some(gpus.iter().all(is_listed) && text.lines().count() == gpus.len())
}

fn time_to_read(path: &std::path::Path) -> String {
    let mut times = Vec::new();
    for _ in 0..20 {
        let start = Instant::now();
        // AMD's driver refuses the file of a GPU that the cgroup denies.
        if let Err(error) = std::fs::read(path) {
            return format!("not read: {error}");
        }
        times.push(start.elapsed().as_micros());
    }
    let first = times.remove(0);
    times.sort_unstable();
    format!("first read {first} us, then {} us", times[times.len() / 2])
}

fn report(agrees: bool, text: &str) -> Verdict {
    let (tone, mark) = if agrees {
        (Tone::Plain, "ok  ")
    } else {
        (Tone::Bad, "FAIL")
    };
    say(tone, &format!("{mark} {text}"))?;
    Ok(agrees)
}

/// At once, since a runtime may take seconds to start, or never do so.
fn say(tone: Tone, text: &str) -> Result<(), Failure> {
    let mut page = Page::new();
    page.line(tone, text);
    page.print()
}
