//! `show --runtime`: our prediction, beside what the real runtime says.

use gres_mapper::inference::NodeView;
use gres_mapper::runtime::View;
use gres_mapper::{Environment, PciAddress, Selector, Vendor};
use serde::Serialize;

use crate::output::{Page, Tone, cell, counted};
use crate::runtimes::Runtime;

#[derive(Serialize)]
pub struct Comparison {
    name: &'static str,
    /// From device 0 on; `None` for a MIG instance on a GPU that is not known.
    predicted: Vec<Option<PciAddress>>,
    /// These two are `None` if there is an `error`.
    devices: Option<Vec<PciAddress>>,
    pub agrees: Option<bool>,
    error: Option<String>,
}

impl Comparison {
    pub fn new(here: &NodeView, env: &Environment) -> Self {
        let view = here.effective_view(env);
        let has_mask = env
            .get(Selector::LevelZero.name())
            .is_some_and(|mask| !mask.is_empty());
        let (name, answer) = if here.vendor() == Some(Vendor::Intel)
            && view.devices.is_empty()
            && has_mask
        {
            let cause = "ZE_AFFINITY_MASK selects no device, and Level Zero crashes on such a mask; correct it, or unset it";
            (Runtime::of(Vendor::Intel).name, Err(cause.to_owned()))
        } else {
            ask(here.vendor())
        };
        Self {
            name,
            predicted: view
                .devices
                .iter()
                .map(|device| device.gpu.map(|gpu| gpu.pci))
                .collect(),
            agrees: answer
                .as_ref()
                .ok()
                .map(|devices| agree(here, &view, devices)),
            devices: answer.clone().ok(),
            error: answer.err(),
        }
    }

    pub fn write(&self, page: &mut Page) {
        let name = self.name;
        let Some(devices) = &self.devices else {
            return page.line(
                Tone::Bad,
                &format!("not confirmed: {}", cell(self.error.as_ref())),
            );
        };
        if self.agrees == Some(true) {
            return page.line(
                Tone::Good,
                &format!(
                    "confirmed: {name} lists {}, as predicted",
                    counted(devices.len(), "device")
                ),
            );
        }
        page.line(Tone::Bad, &format!("{name} does not list what was predicted; please report this, with 'gpu-remap snapshot'"));
        let mut rows = vec![(
            Tone::Heading,
            ["ORDINAL", "PREDICTED", name].map(str::to_owned).to_vec(),
        )];
        for at in 0..devices.len().max(self.predicted.len()) {
            let predicted = self.predicted.get(at).copied().flatten();
            rows.push((
                Tone::Plain,
                vec![at.to_string(), cell(predicted), cell(devices.get(at))],
            ));
        }
        page.table(&rows);
    }
}

/// Where we found no GPU, any runtime that finds one proves us wrong.
fn ask(vendor: Option<Vendor>) -> (&'static str, Result<Vec<PciAddress>, String>) {
    let vendors = vendor.map_or(vec![Vendor::Nvidia, Vendor::Amd, Vendor::Intel], |vendor| {
        vec![vendor]
    });
    let mut name = "any runtime";
    let mut answer = None;
    let mut errors = Vec::new();
    for runtime in vendors.into_iter().map(Runtime::of) {
        match runtime.devices() {
            Ok(devices) if answer.as_ref().is_none_or(Vec::is_empty) => {
                name = runtime.name;
                answer = Some(devices);
            }
            Ok(_) => {}
            Err(error) => errors.push(error),
        }
    }
    let name = vendor.map_or(name, |vendor| Runtime::of(vendor).name);
    (name, answer.ok_or_else(|| errors.join(". Also, ")))
}

fn agree(here: &NodeView, view: &View, devices: &[PciAddress]) -> bool {
    // HIP may put a partition's number where the function belongs.
    let card = |address: &PciAddress| {
        let is_known = here.node.gpus.iter().any(|gpu| gpu.pci == *address);
        Some(if is_known {
            *address
        } else {
            address.first_function()
        })
    };
    let mut listed: Vec<_> = devices.iter().map(card).collect();
    let mut predicted: Vec<_> = view
        .devices
        .iter()
        .map(|device| device.gpu.map(|gpu| gpu.pci))
        .collect();
    if view.devices.iter().any(|device| device.instance.is_some()) {
        // CUDA may show a process only the first MIG instances of a list.
        let fit = listed
            .iter()
            .zip(&predicted)
            .all(|(listed, predicted)| predicted.is_none() || listed == predicted);
        return fit && (1..=predicted.len()).contains(&listed.len());
    }
    if !view.in_order {
        listed.sort();
        predicted.sort();
    }
    listed == predicted
}
