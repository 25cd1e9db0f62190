//! The few settings of `slurm.conf` and `cgroup.conf` that bear on GPUs. Others are passed over.

use gres_mapper::Error;
use gres_mapper::slurm::MAX_GRES;
use gres_mapper::text::digits_in;

use super::hostlist;
use super::syntax::{self, Load};

/// What `slurm.conf` says for one node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SlurmConf {
    /// The types and counts of GPUs in the node's `Gres=`; `None` if the node has no line.
    pub gpus: Option<Vec<(Option<String>, usize)>>,
    /// The name of each resource in the node's `Gres=`, as it is written.
    pub resources: Vec<String>,
    /// The node's `Sockets=`.
    pub sockets: Option<u32>,
    /// The node's `CoresPerSocket=`.
    pub cores_per_socket: Option<u32>,
    /// The `NodeName=` of every line that has GPUs.
    pub gpu_nodes: Vec<String>,
    /// Whether `SlurmdParameters=` has Slurm take NUMA domains or caches for sockets.
    pub splits_sockets: bool,
    /// Whether `TaskPlugin=` has `cgroup`.
    pub task_cgroup: bool,
    /// `PlugStackConfig=`
    pub plugstack: Option<String>,
    /// `PluginDir=`
    pub plugin_dir: Option<String>,
    /// If the name was a host's, the first node that `NodeHostname=` puts on it.
    pub alias: Option<String>,
}

impl SlurmConf {
    /// How many GPUs the node's `Gres=` counts.
    pub fn gpu_count(&self) -> usize {
        self.gpus.iter().flatten().map(|(_, count)| count).sum()
    }

    /// Reads `file` for the node called `node`.
    pub fn read(file: &str, node: &str, load: Load<'_>) -> Result<Self, Error> {
        let mut conf = Self::default();
        let mut gpus = Vec::new();
        let mut default_has_gpus = false;
        syntax::read(file, load, &mut |line| {
            let pairs = || line.pairs().map_while(Result::ok);
            let get = |wanted: &str| line.get(wanted);
            let Some((_, names)) = pairs()
                .next()
                .filter(|(key, _)| key.eq_ignore_ascii_case("NodeName"))
            else {
                conf.task_cgroup = get("TaskPlugin")
                    .map_or(conf.task_cgroup, |plugins| plugins.contains("cgroup"));
                conf.splits_sockets |= get("SlurmdParameters")
                    .is_some_and(|list| list.to_ascii_lowercase().contains("_as_socket"));
                conf.plugstack = get("PlugStackConfig")
                    .map(str::to_owned)
                    .or(conf.plugstack.take());
                conf.plugin_dir = get("PluginDir")
                    .map(str::to_owned)
                    .or(conf.plugin_dir.take());
                return Ok(());
            };
            let is_default = names.eq_ignore_ascii_case("DEFAULT");
            let has_gpus =
                get("Gres").map_or(default_has_gpus, |gres| !gpu_counts(gres).is_empty());
            if is_default {
                default_has_gpus = has_gpus;
            } else if has_gpus {
                conf.gpu_nodes.push(names.to_owned());
            }
            if conf.gpus.is_some() {
                return Ok(());
            }
            if is_default || hostlist::matches(names, node).map_err(|error| line.error(error))? {
                let number = |key: &str| get(key).and_then(|text| digits_in(text, 10));
                conf.sockets = number("Sockets")
                    .or(number("SocketsPerBoard"))
                    .or(conf.sockets);
                conf.cores_per_socket = number("CoresPerSocket").or(conf.cores_per_socket);
                gpus = get("Gres").map_or(std::mem::take(&mut gpus), gpu_counts);
                if let Some(gres) = get("Gres") {
                    let names = gres.split(',').filter_map(|item| item.split(':').next());
                    conf.resources = names.take(64).map(str::to_owned).collect();
                }
                conf.gpus = (!is_default).then(|| gpus.clone());
            } else if let Some(hosts) =
                get("NodeHostname").filter(|hosts| hostlist::matches(hosts, node) == Ok(true))
            {
                let at = hostlist::expand(hosts)
                    .ok()
                    .and_then(|hosts| hosts.iter().position(|host| host == node));
                let name = at.and_then(|at| hostlist::expand(names).ok()?.into_iter().nth(at));
                conf.alias = conf.alias.take().or(name);
            }
            Ok(())
        })?;
        Ok(conf)
    }
}

/// Parses the GPUs of a value such as `gpu:a100:4,gpu:t4:2,shard:16`.
fn gpu_counts(gres: &str) -> Vec<(Option<String>, usize)> {
    let gpu = |item: &str| {
        let item = item.split_once('(').map_or(item, |(item, _sockets)| item);
        let mut parts: Vec<&str> = item
            .split(':')
            .filter(|part| *part != "no_consume")
            .collect();
        let count = parts.last().and_then(|last| digits_in(last, 10));
        parts.truncate(parts.len() - usize::from(count.is_some()));
        let kind = parts.get(1).map(|kind| (*kind).to_owned());
        parts
            .first()?
            .eq_ignore_ascii_case("gpu")
            .then_some((kind, count.unwrap_or(1).min(MAX_GRES) as usize))
    };
    gres.split(',').filter_map(gpu).take(64).collect()
}

/// Whether this `cgroup.conf` has `ConstrainDevices` on.
pub fn constrains_devices(file: &str, load: Load<'_>) -> Result<bool, Error> {
    let mut constrains = false;
    syntax::read(file, load, &mut |line| {
        for (_, value) in line
            .pairs()
            .map_while(Result::ok)
            .filter(|(key, _)| key.eq_ignore_ascii_case("ConstrainDevices"))
        {
            constrains = ["yes", "true", "up", "1"]
                .iter()
                .any(|on| on.eq_ignore_ascii_case(value));
        }
        Ok(())
    })?;
    Ok(constrains)
}
