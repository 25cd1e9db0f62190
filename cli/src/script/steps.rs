//! Predicts the steps of a job script with the model of Slurm.

use gres_mapper::slurm::Binding;
use gres_mapper::srun::{Flags, Size};
use gres_mapper::{
    CpuSet, Environment, Error, ErrorKind, GresIndex, GresSet, Launch, Node, Request, SlurmVersion,
    Srun,
};

use super::Script;
use super::command::{Command, is_shell_script};
use super::header::IgnoredDirective;
use super::shell::{self, Listing};
use super::words::{TASK_VARIABLES, UNKNOWN, for_display};

const MAX_STEPS: usize = 100;
/// With these flags, a step differs from what the model predicts.
const NOT_MODELLED: [&str; 4] = [
    "--het-group",
    "--pack-group",
    "--jobid",
    "--gpus-per-socket",
];

/// The cluster that a prediction assumes.
pub struct Cluster {
    pub node: Node,
    pub slurm: SlurmVersion,
    /// The job's GPUs, if the user has named them.
    pub allocation: Option<GresSet>,
    pub step_cpus: Option<CpuSet>,
    /// Replaces each step's own `--gpu-remap`.
    pub remap: Option<Request>,
    /// Whether `remap` is the site's `default=`, and not the flag.
    pub is_site_default: bool,
    pub has_slurm_source: bool,
}

pub struct PredictedJob {
    pub size: Size,
    /// `SLURM_NTASKS`, if the job sets it.
    pub tasks: Option<usize>,
    /// False for a job with whole nodes, which gets however many GPUs those have.
    pub knows_gpu_count: bool,
    /// Whether the scheduler may spread the job over its nodes in another way than `size` assumes.
    pub may_be_uneven: bool,
    pub allocation: GresSet,
    /// Every command of the batch script.
    pub commands: Vec<Command>,
    /// Each `srun`, with its prediction or the reason why there is none.
    pub steps: Vec<(Command, Result<PredictedStep, Error>)>,
    listing: Listing,
}

pub struct PredictedStep {
    pub flags: Flags,
    pub size: Size,
    /// The mapping that the step itself asks for, by the flag, the variable or `exec`.
    pub own_request: Option<Request>,
    /// The mapping that `launch.remapped` shows.
    pub request: Request,
    pub launch: Launch,
    /// What each task runs, after any `gpu-remap exec`.
    pub program: Command,
    pub warning: Option<&'static str>,
}

fn unknown(cause: impl Into<String>, remedy: &str) -> Error {
    Error::new(ErrorKind::Ambiguous, cause).with_remedy(remedy)
}

impl Script {
    /// The directives that `sbatch` ignores.
    pub fn ignored_directives(&self) -> Result<Vec<IgnoredDirective>, Error> {
        let comments = shell::read(&self.text, Default::default())?.comments;
        Ok(comments
            .iter()
            .filter_map(|(text, line, column)| self.header.ignored(text, *line, *column))
            .collect())
    }

    pub fn predict(&self, cluster: &Cluster) -> Result<PredictedJob, Error> {
        if !is_shell_script(&self.text) {
            return Err(unknown(
                "the script is not for sh or bash",
                "give its srun line to 'gpu-remap explain'",
            ));
        }
        if self.header.is_heterogeneous {
            return Err(unknown(
                "the job has several components",
                "give each component's srun line to 'gpu-remap explain'",
            ));
        }
        let size = self.job.size(cluster.node.gres.len())?;
        let allocation = cluster
            .allocation
            .clone()
            .unwrap_or_else(|| scattered(size.gpus, cluster.node.gres.len()));
        let mut listing = shell::read(
            &self.text,
            (*Command::new(&[], &self.environment(&size, &allocation, cluster)).variables).clone(),
        )?;
        let commands: Vec<Command> = listing
            .commands
            .drain(..)
            .map(Command::without_prefixes)
            .collect();
        let sruns: Vec<&Command> = commands
            .iter()
            .filter(|command| command.name() == "srun")
            .collect();
        if sruns.len() > MAX_STEPS {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the script has over {MAX_STEPS} srun lines"),
            )
            .with_remedy("check a part of it"));
        }
        let predict = |srun: &Command| {
            let mut flags = flags_of(srun)?;
            // The job's flag overrides the variable.
            flags.gpu_remap = flags
                .gpu_remap
                .or(self.job.flags.gpu_remap)
                .or(exported_request(srun)?);
            predict_step(
                cluster,
                self.job.for_step(&flags, &size)?,
                &allocation,
                srun,
            )
        };
        let steps = sruns
            .into_iter()
            .map(|srun| (srun.clone(), predict(srun)))
            .collect();
        Ok(PredictedJob {
            knows_gpu_count: !self.job.is_exclusive(),
            may_be_uneven: self.job.may_be_uneven(),
            tasks: self.job.tasks(&size),
            size,
            allocation,
            commands,
            steps,
            listing,
        })
    }

    /// Slurm's variables in the batch script.
    fn environment(&self, size: &Size, allocation: &GresSet, cluster: &Cluster) -> Environment {
        let numbers = self
            .job
            .variables(size)
            .into_iter()
            .chain(TASK_VARIABLES.map(|name| (name, 0)));
        let mut env: Environment = numbers
            .map(|(name, number)| (name, number.to_string()))
            .collect();
        env.set("SLURM_JOB_GPUS", Some(&allocation.to_string()));
        let ordinals: GresSet = (0..allocation.len() as u32).map(GresIndex).collect();
        let list = if cluster.node.constrained {
            &ordinals
        } else {
            allocation
        };
        for selector in &cluster.node.selectors {
            env.set(selector.name(), Some(&list.to_string()));
        }
        env
    }
}

impl PredictedJob {
    /// The first line that is not valid shell syntax. Nothing from there on was read.
    pub fn syntax_error(&self) -> Option<usize> {
        self.listing.syntax_error
    }

    /// The text of a file that the script writes, or that exists beside it.
    pub fn file(&self, script: &Script, path: &str) -> Option<String> {
        let written = self.listing.written_files.get(path.rsplit('/').next()?);
        written.cloned().or_else(|| script.file(path))
    }
}

/// The GPUs of a job on a shared node: the node's last GPU, and the others from GPU 1 on.
fn scattered(count: usize, total: usize) -> GresSet {
    let first = usize::from(count < total);
    (first..total)
        .take(count.saturating_sub(1))
        .chain([total.saturating_sub(1)])
        .map(|index| GresIndex(index as u32))
        .collect()
}

fn exported_request(command: &Command) -> Result<Option<Request>, Error> {
    match command
        .variables
        .get(Request::VARIABLE)
        .filter(|value| value.is_exported && !value.text.is_empty())
    {
        Some(value) if value.is_known() => value.text.parse().map(Some),
        Some(value) => Err(depends_on(&value.text)),
        None => Ok(None),
    }
}

fn depends_on(word: &str) -> Error {
    unknown(
        format!(
            "it depends on {}, whose value is known only when the job runs",
            for_display(word)
        ),
        "give the line with its values to 'gpu-remap explain'",
    )
}

impl Command {
    /// The flags of this `srun`, with its `SLURM_GPU_REMAP`.
    pub fn srun_flags(&self) -> Result<Flags, Error> {
        let mut flags = flags_of(self)?;
        flags.gpu_remap = flags.gpu_remap.or(exported_request(self)?);
        Ok(flags)
    }
}

fn flags_of(srun: &Command) -> Result<Flags, Error> {
    let arguments = &srun.words[1..];
    let first_unknown = arguments.iter().find(|word| word.contains(UNKNOWN));
    // An unknown value is harmless in a flag that the model ignores. In the program's place, it may hold more flags.
    let is_certain = |flags: &Flags| {
        !flags.contains(UNKNOWN)
            && flags
                .program()
                .first()
                .is_none_or(|program| !program.starts_with(UNKNOWN) || program.contains('/'))
    };
    match (Flags::from_arguments(arguments), first_unknown) {
        (Ok(flags), _) if is_certain(&flags) => Ok(flags),
        (_, Some(word)) => Err(depends_on(word)),
        (result, None) => result,
    }
}

/// Predicts the step of `srun`, which has these `flags` and runs in a job with the GPUs of `allocation`.
pub fn predict_step(
    cluster: &Cluster,
    mut flags: Flags,
    allocation: &GresSet,
    srun: &Command,
) -> Result<PredictedStep, Error> {
    if let Some(flag) = flags
        .passed_over()
        .iter()
        .find(|flag| NOT_MODELLED.contains(&flag.as_str()))
    {
        return Err(unknown(
            format!("the model of Slurm does not follow {flag}"),
            "describe the step with -n, -N and --gpus-per-node",
        ));
    }
    let mut program = Command {
        words: flags.program().to_vec(),
        ..srun.clone()
    }
    .without_prefixes();
    let mut own_request = flags.gpu_remap;
    let mut warning = None;
    if let Some((value, wrapped)) = program.after_exec() {
        let mut own_flags = program
            .words
            .iter()
            .take(program.words.len() - wrapped.words.len());
        if own_flags.any(|flag| flag.starts_with("--claim")) {
            return Err(unknown(
                "--claim chooses each GPU when the run starts".to_owned(),
                "see the running job with 'gpu-remap doctor --job ID'",
            ));
        }
        let mut request = match value {
            Some(value) if value.contains(UNKNOWN) => return Err(depends_on(&value)),
            Some(value) => value.parse()?,
            None => exported_request(&program)?.unwrap_or_default(),
        };
        let options = flags.options();
        let is_confined = Binding::parse(&options.tres_bind, false) != Binding::None
            && !options.sharing
            && cluster.node.constrained;
        let is_lifted = own_request.is_some_and(|request| request.mode().places());
        if request.mode().places() && is_confined && !is_lifted {
            request = request.as_repair();
            warning = Some(
                "exec cannot lift a binding, so the tasks keep Slurm's GPUs; add --gpu-bind=none",
            );
        }
        (own_request, program) = (Some(request), wrapped);
    }
    let request = cluster.remap.or(own_request).unwrap_or_default();
    flags.gpu_remap = (!cluster.is_site_default).then_some(request);

    let mut model = Srun::from(flags.clone()).slurm(cluster.slurm);
    if cluster.is_site_default {
        model = model.site_default(request);
    }
    if let Some(cpus) = &cluster.step_cpus {
        model = model.step_cpus(cpus.clone());
    }
    if cluster.has_slurm_source {
        model = model.with_slurm_source();
    }
    for (name, value) in srun.variables.iter().filter(|(name, value)| {
        value.line > 0 && value.is_exported && value.is_known() && *name != Request::VARIABLE
    }) {
        model = model.env(name, &value.text);
    }
    let launch = model.run(&cluster.node, allocation.clone())?;
    let size = flags.size(allocation.len())?;
    Ok(PredictedStep {
        flags,
        size,
        own_request,
        request,
        launch,
        program,
        warning,
    })
}
