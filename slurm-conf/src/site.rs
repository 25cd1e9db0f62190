//! What only `check` reads in `slurm.conf`: where `slurmd` logs, and which nodes share a host.

use gres_mapper::Error;

use super::hostlist::{expand, matches};
use super::syntax::{self, Line, Load};

/// The settings of `slurmd`'s log, as they are written.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Logging {
    /// `SlurmdLogFile=`
    pub file: Option<String>,
    /// `SlurmdDebug=`
    pub level: Option<String>,
    /// `SlurmdSyslogDebug=`
    pub syslog_level: Option<String>,
}

impl Logging {
    /// Reads them from `file`.
    pub fn read(file: &str, load: Load<'_>) -> Result<Self, Error> {
        let mut logging = Self::default();
        syntax::read(file, load, &mut |line| {
            for (key, setting) in [
                ("SlurmdLogFile", &mut logging.file),
                ("SlurmdDebug", &mut logging.level),
                ("SlurmdSyslogDebug", &mut logging.syslog_level),
            ] {
                if let Some(value) = line.get(key) {
                    *setting = Some(value.to_owned());
                }
            }
            Ok(())
        })?;
        Ok(logging)
    }
}

/// More than any site runs on one host.
const MAX_NODES_ON_HOST: usize = 64;

/// The other nodes that `NodeHostname=` puts on the host of `node`.
pub fn nodes_on_its_host(file: &str, node: &str, load: Load<'_>) -> Result<Vec<String>, Error> {
    let mut own = node.to_owned();
    syntax::read(file, load, &mut |line| {
        let mut hosted = hosts_on_line(line, "NodeName", node).into_iter();
        if let Some((_, host)) = hosted.find(|(name, _)| name == node) {
            own = host;
        }
        Ok(())
    })?;
    let mut others = Vec::new();
    syntax::read(file, load, &mut |line| {
        let hosted = hosts_on_line(line, "NodeHostname", &own).into_iter();
        others.extend(
            hosted
                .filter(|(name, host)| *host == own && name != node)
                .map(|(name, _)| name),
        );
        if others.len() > MAX_NODES_ON_HOST {
            return Err(line
                .error(format!("over {MAX_NODES_ON_HOST} nodes run on one host"))
                .with_remedy("correct NodeHostname="));
        }
        Ok(())
    })?;
    Ok(others)
}

/// Each of the line's nodes with its host, if its `key` lists `wanted`. No other line is expanded.
fn hosts_on_line(line: &Line, key: &str, wanted: &str) -> Vec<(String, String)> {
    if line
        .get(key)
        .is_none_or(|list| matches(list, wanted) != Ok(true))
    {
        return Vec::new();
    }
    let listed = |key| {
        line.get(key)
            .and_then(|list| expand(list).ok())
            .unwrap_or_default()
    };
    // One host may stand for all the line's nodes.
    listed("NodeName")
        .into_iter()
        .zip(listed("NodeHostname").into_iter().cycle())
        .collect()
}
