//! In `srun`, `sbatch` and `salloc`, as the user.

use std::ffi::CStr;
use std::net::ToSocketAddrs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use gres_mapper::mapping::before_launch;
use gres_mapper::slurm::{Forwarded, SrunOptions, StepPart, overridden_tasks};
use gres_mapper::variables::is_relevant;
use gres_mapper::{Environment, Request};
use slurm_spank::{Context, SpankHandle};

use crate::ffi::{CommandEnvironment, Layout, ParsedOptions};

/// Slurm hands a job's flag on in these, to its steps but also to every job that it submits.
const JOBS_FLAG: [&str; 2] = [
    "_SLURM_SPANK_OPTION_gpu_remap_gpu_remap",
    "SLURM_SPANK__SLURM_SPANK_OPTION_gpu_remap_gpu_remap",
];

fn own_environment() -> Environment {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| is_relevant(name))?;
        Some((name, value.to_string_lossy().into_owned()))
    });
    variables.collect()
}

/// Inside a mapped task, the command would pass that task's mapping on to the new step or job. This runs before the
/// command reads its options, because `srun` reads `SLURM_CPU_BIND` as an option.
pub(crate) fn remove_leftovers(context: Context, command_env: &CommandEnvironment) {
    let env = own_environment();
    for change in before_launch(&env) {
        command_env.set(&change.name, change.value.as_deref());
    }
    let makes_a_job = context == Context::Allocator || env.get("SLURM_JOB_ID").is_none();
    if makes_a_job {
        JOBS_FLAG
            .iter()
            .for_each(|name| command_env.set(name, None));
    }
}

fn read(parsed: &ParsedOptions) -> SrunOptions {
    let number = |name: &CStr| {
        parsed
            .is_set(name)
            .then(|| parsed.get(name)?.parse().ok())?
    };
    SrunOptions {
        tres_bind: parsed.get(c"tres-bind").unwrap_or_default(),
        tres_bind_given: parsed.is_set(c"tres-bind"),
        gpu_bind_given: parsed.is_set(c"gpu-bind"),
        tres_per_task: parsed.get(c"tres-per-task").unwrap_or_default(),
        tasks_per_gpu: number(c"ntasks-per-gpu").or(number(c"ntasks-per-tres")),
        threads_per_core: parsed
            .get(c"threads-per-core")
            .and_then(|threads| threads.parse::<u8>().ok())
            .map(usize::from),
        sharing: parsed
            .get(c"gres-flags")
            .is_some_and(|flags| flags.contains("allow-task-sharing")),
        external_launcher: parsed.is_set(c"external-launcher"),
    }
}

/// Runs before anything is allocated, once for each component of a heterogeneous step. `request` is the user's flag, if
/// any.
pub(crate) fn tell_nodes(request: Option<Request>, command_env: &CommandEnvironment) {
    static IS_LATER_COMPONENT: AtomicBool = AtomicBool::new(false);
    if request.is_some() {
        command_env.set(Forwarded::EXPECTED, Some("1"));
    }
    let Some(parsed) = ParsedOptions::current() else {
        return;
    };
    let env = own_environment();
    let is_only_one = !IS_LATER_COMPONENT.swap(true, SeqCst);
    if let Some(request) = request {
        if is_only_one {
            check_number_of_tasks(request, &parsed, &env);
        }
        if let Some(binding) = read(&parsed).own_binding(&env) {
            parsed.set(c"tres-bind", &binding);
        }
    }
    // Components share this environment, so each is told its own later.
    let launch = is_only_one.then(|| Forwarded::new(&read(&parsed), &env).to_string());
    command_env.set(Forwarded::VARIABLE, launch.as_deref());
}

fn check_number_of_tasks(request: Request, parsed: &ParsedOptions, env: &Environment) {
    let arguments: Vec<String> = std::env::args_os()
        .take(crate::ffi::first_operand())
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    // The nodes may be a range.
    let number = |name: &CStr| parsed.get(name)?.split('-').next()?.parse().ok();
    let (Some(tasks), Some(nodes)) = (number(c"ntasks"), number(c"nodes")) else {
        return;
    };
    if let Some(warning) = overridden_tasks(&arguments, tasks, nodes, &read(parsed), env) {
        log::error!("{warning}");
        if request.strict {
            crate::ffi::exit();
        }
    }
}

/// Once Slurm has laid the step out. `srun --async` does not come here.
pub(crate) fn tell_components(
    spank: &SpankHandle,
    request: Option<Request>,
    layout: &dyn Fn() -> Option<Layout>,
) {
    let components = ParsedOptions::of_all_components();
    let mut first_node = None;
    if request.is_some_and(|request| request.torch) {
        let layout = if components.len() > 1 {
            layout_with_task_0(spank, &components)
        } else {
            layout()
        };
        first_node = layout.map(|layout| name_and_address(&layout));
    }
    // A variable that srun gained now would reach only one component.
    for parsed in &components {
        let mut items = Vec::new();
        if std::env::var_os(Forwarded::VARIABLE).is_none() {
            let launch = Forwarded::new(&read(parsed), &own_environment());
            items.push(format!("{}={launch}", Forwarded::VARIABLE));
        }
        items.extend(
            first_node
                .as_ref()
                .map(|node| format!("{}={node}", Forwarded::FIRST_NODE)),
        );
        if !items.is_empty() {
            items.push(parsed.get(c"export").unwrap_or("ALL".to_owned()));
            parsed.set(c"export", &items.join(","));
        }
    }
}

/// The hook gets the layout of whichever component is ready first, so this asks the controller.
fn layout_with_task_0(spank: &SpankHandle, components: &[ParsedOptions]) -> Option<Layout> {
    // The first component gets its number only after parsing.
    let het_group = |parsed: &ParsedOptions| parsed.get(c"het-group").unwrap_or("0".to_owned());
    let groups: Vec<String> = components.iter().map(het_group).collect();
    let part = StepPart::with_task_0(spank.job_id().ok()?, &groups, &own_environment());
    Layout::of_part(part, spank.job_stepid().ok()?)
}

fn name_and_address(layout: &Layout) -> String {
    let name = &layout.first_node;
    if (name.as_str(), 0).to_socket_addrs().is_ok() {
        return name.clone();
    }
    layout
        .address()
        .map_or(name.clone(), |address| format!("{name}/{address}"))
}
