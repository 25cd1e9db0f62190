//! The flags of `srun` that the model does not follow. A pasted line may have them, and they are named.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// Each is a long name, with its letter after a `/`.
const WITHOUT_VALUE: &str = "\
    async consolidate-segments contiguous disable-status/X hold/H interactive label/l multi-prog no-allocate/Z \
    oversubscribe/s parsable preserve-env/E quiet/Q quit-on-interrupt reboot spread-job \
    spread-segments stepmgr test-only unbuffered/u use-min-nodes verbose/v wait-for-children whole";
/// Their value must be attached.
const WITH_OPTIONAL_VALUE: &str = "\
    bcast compress immediate/I kill-on-bad-exit/K oom-kill-step nice no-kill/k overlap propagate pty resv-ports \
    send-libs x11";
const WITH_VALUE: &str = "\
    accel-bind account/A acctg-freq bbf bcast-exclude begin/b bb cluster-constraint chdir/D clusters/M cluster \
    comment constraint/C container container-id runtime context core-spec/S cores-per-socket cpu-freq cpus-per-gpu \
    deadline delay-boot dependency/d epilog error/e exclude/x export extra extra-node-info/B gpu-freq \
    gpus-per-socket treewidth ignore-signals input/i jobid job-name/J licenses/L mail-type mail-user threads/T \
    mcs-label mem mem-per-cpu mem-per-gpu mem-update mincpus mpi msg-timeout network nodefile/F nodelist/w \
    ntasks-per-core ntasks-per-socket open-mode output/o pack-group het-group partition/p prefer priority profile \
    prolog qos/q relative/r reservation resources segment signal slurmd-debug sockets-per-node switches \
    task-epilog task-prolog thread-spec time/t time-min tmp wait/W wckey";

/// The flags of pyxis that take a value. Other plugins' flags are recognised by their `=`.
const OF_PYXIS: &str = "container-env container-image container-mounts container-name container-save container-workdir";
const PYXIS_SWITCHES: &str = "\
container-entrypoint container-entrypoint-log container-mount-home container-readonly container-remap-root \
container-writable no-container-entrypoint no-container-mount-home no-container-remap-root";

/// The long names of the ignored flags that were given.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct IgnoredFlags(pub Vec<String>);

fn long_name(entry: &'static str) -> &'static str {
    entry.split_once('/').map_or(entry, |(long, _)| long)
}

fn arguments(table: &'static str) -> impl Iterator<Item = Arg> {
    table.split(' ').map(|entry| {
        let letter = entry
            .split_once('/')
            .and_then(|(_, letter)| letter.chars().next());
        let name = long_name(entry);
        Arg::new(name)
            .long(name)
            .short(letter)
            .action(ArgAction::Set)
            .hide(true)
    })
}

impl Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let optional = |flag: Arg| {
            flag.num_args(0..=1)
                .require_equals(true)
                .default_missing_value("")
        };
        command
            .args(
                arguments(WITHOUT_VALUE)
                    .chain(arguments(PYXIS_SWITCHES))
                    .map(|flag| flag.num_args(0).default_missing_value("")),
            )
            .args(arguments(WITH_OPTIONAL_VALUE).map(optional))
            .args(arguments(WITH_VALUE).chain(arguments(OF_PYXIS)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let tables = [
            WITHOUT_VALUE,
            WITH_OPTIONAL_VALUE,
            WITH_VALUE,
            OF_PYXIS,
            PYXIS_SWITCHES,
        ];
        let names = tables
            .iter()
            .flat_map(|table| table.split(' '))
            .map(long_name);
        Ok(Self(
            names
                .filter(|name| matches.contains_id(name))
                .map(str::to_owned)
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// Turns the flags of `srun` into those of `sbatch`.
pub(super) fn for_sbatch(command: Command) -> Command {
    command
        .mut_arg("wait", |flag| flag.num_args(0).default_missing_value(""))
        .args(arguments(
            "array/a batch export-file gid kill-on-invalid-dep uid wait-all-nodes wrap",
        ))
        .args(
            arguments("ignore-pbs no-requeue requeue")
                .map(|flag| flag.num_args(0).default_missing_value("")),
        )
}

/// `srun` takes `-K1` and `-I60`, where clap wants an `=`.
pub(super) fn with_equals(word: &str) -> String {
    match word.split_at_checked(2) {
        Some((flag @ ("-K" | "-I" | "-k"), value)) if value.parse::<u32>().is_ok() => {
            format!("{flag}={value}")
        }
        _ => word.to_owned(),
    }
}
