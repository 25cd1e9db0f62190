//! `gres.conf`, `slurm.conf` and `fake_gpus.conf`, with `~` between them.

#![no_main]

use slurm_conf::{Detected, GresConf, SlurmConf, constrains_devices, managed_gpus};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let part = |at: usize| text.split('~').nth(at).unwrap_or("");
    let load = &mut |file: &str| Ok(part(file.len() % 4).to_owned());
    let _ = constrains_devices("c", load);
    let declared = SlurmConf::read("s", "n1", load)
        .ok()
        .and_then(|conf| conf.gpus);
    let detected = Detected::from_fake_gpus(part(2))
        .ok()
        .filter(|found| !found.is_empty());
    match GresConf::read("gres", "n1", load)
        .and_then(|conf| managed_gpus(&conf, declared.as_deref(), detected))
    {
        Ok(gpus) => assert!(gpus.len() <= 1024),
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});
