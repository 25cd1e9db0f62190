#[path = "../spank-plugin/slurm_source.rs"]
mod slurm_source;

/// The release of the tree in `SLURM_SOURCE`, if the plugin's declarations fit it. The plugin's build says why not.
fn checked_release() -> Option<String> {
    let tree = slurm_source::tree()?;
    let header = std::fs::read_to_string(tree.join("slurm/slurm_version.h")).ok()?;
    let (_, rest) = header.split_once("#define SLURM_VERSION_NUMBER 0x")?;
    let version = u32::from_str_radix(rest.split_whitespace().next()?, 16).ok()?;
    let fits = slurm_source::misfit(&tree, version) == Ok(None);
    fits.then(|| format!("{}.{}", version >> 16, (version >> 8) & 0xff))
}

/// `+` and what tells this build from others, if that is known.
fn build_id() -> String {
    for path in ["src", "../.git/logs/HEAD"]
        .into_iter()
        .filter(|path| std::path::Path::new(path).exists())
    {
        println!("cargo::rerun-if-changed={path}");
    }
    match std::process::Command::new("../packaging/build-id").output() {
        Ok(output) if output.status.success() => {
            format!("+{}", String::from_utf8_lossy(&output.stdout).trim())
        }
        _ => String::new(),
    }
}

fn main() {
    println!("cargo::rustc-env=BUILD_ID={}", build_id());
    if let Some(release) = checked_release() {
        println!("cargo::rustc-env=CHECKED_SLURM={release}");
    }
    // With the unwinder built in, `exec` does not load libgcc_s for every task.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
