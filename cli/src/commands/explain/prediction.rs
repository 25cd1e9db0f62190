//! A launch as `explain` shows it, and as its JSON.

use std::collections::BTreeMap;

use gres_mapper::{CpuSet, GresIndex, LaunchedTask, variables};
use serde::Serialize;

use crate::script::PredictedStep;

#[derive(Serialize)]
pub struct Prediction<'a> {
    pub step_gpus: &'a [GresIndex],
    pub tasks: Vec<Row<'a>>,
    pub warnings: Vec<&'a str>,
    /// Why the plugin would not start the step.
    pub failure: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub passed_over: Vec<String>,
}

#[derive(Serialize)]
pub struct Row<'a> {
    pub task: usize,
    /// Those that Slurm gives it.
    pub cpus: &'a CpuSet,
    pub slurm: Side<'a>,
    pub remapped: Side<'a>,
}

#[derive(Serialize)]
pub struct Side<'a> {
    pub environment: BTreeMap<&'static str, &'a str>,
    pub gpus: &'a [Option<GresIndex>],
    pub reachable: &'a [GresIndex],
    pub cpus: &'a CpuSet,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<&'a [u32]>,
    pub near: Option<bool>,
    pub nearer: Option<&'a str>,
}

impl<'a> Prediction<'a> {
    pub fn new(step: &'a PredictedStep) -> Self {
        let launch = &step.launch;
        let row = |(task, (stock, remapped)): (usize, (&'a LaunchedTask, _))| Row {
            task,
            cpus: stock.cpus(),
            slurm: Side::new(stock),
            remapped: Side::new(remapped),
        };
        Self {
            step_gpus: &launch.gpus,
            tasks: launch
                .stock
                .iter()
                .zip(&launch.remapped)
                .enumerate()
                .map(row)
                .collect(),
            warnings: launch
                .remapped
                .iter()
                .flat_map(LaunchedTask::warnings)
                .map(String::as_str)
                .chain(step.warning)
                .collect(),
            failure: launch.remapped.iter().find_map(LaunchedTask::failure),
            passed_over: step.flags.passed_over(),
        }
    }
}

impl<'a> Side<'a> {
    fn new(task: &'a LaunchedTask) -> Self {
        Self {
            environment: variables::explained()
                .filter_map(|name| Some((name, task.env(name)?)))
                .collect(),
            gpus: task.devices(),
            reachable: task.reachable(),
            cpus: task.cpus(),
            memory: task.memory(),
            near: task.is_near(),
            nearer: task.nearer(),
        }
    }
}
