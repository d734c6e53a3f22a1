//! Which part of the model goes on which device. A pure function of the model's sizes and the devices' measurements.
//!
//! `search` proposes which devices work together and in what order, `pipeline` cuts the layers among them and
//! times the result, and `group` knows what layers take of the ranks of one stage.

mod device;
mod group;
mod pipeline;
mod reasons;
mod search;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;

pub(crate) use device::{Device, Link, host};
pub(crate) use group::Group;
use group::Groups;
pub(crate) use pipeline::Speed;
use tandem_model::Model;
use tandem_step::{Limits, PAGE_TOKENS};

use crate::Settings;

/// With no context asked for, a plan is worth having if it holds this many tokens.
const USEFUL_CONTEXT: usize = 4096;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Split {
    /// The fastest plan, on as many devices as help.
    #[default]
    Auto,
    /// Some layers on every device.
    Layers,
    /// A part of each layer on every device, or on each of a stage's [`Settings::ranks`].
    Tensor,
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub stages: Vec<Stage>,
    pub context: usize,
    pub limits: Limits,
    pub speed: Speed,
}

#[derive(Clone)]
pub(crate) struct Stage {
    pub group: Rc<Group>,
    pub layers: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("--context {asked} is more than the {most} positions that this model was made for")]
    ContextTooLong { asked: usize, most: usize },
    #[error("the model has {layers} layers, too few to split over {devices} devices")]
    TooManyDevices { layers: usize, devices: usize },
    /// `short` and `offered` are in MiB, and `short` is for each device.
    #[error(
        "the model does not fit: with a context of {context} tokens it needs {short} MiB more{}, and the devices offer \
         {offered} MiB; {}",
        if *devices > 1 { " on each device" } else { "" },
        fits.map_or("add a device or a worker, or use a smaller file".into(), |fits| format!("--context {fits} would fit"))
    )]
    DoesNotFit { context: usize, short: u64, offered: u64, devices: usize, fits: Option<usize> },
    #[error(
        "workers {0} and {1} cannot reach each other, as one joined over loopback; give it the coordinator's LAN address"
    )]
    Unreachable(String, String),
}

pub(crate) struct Planner<'a> {
    model: &'a Model,
    settings: &'a Settings,
    /// In the order of joining. There is at least one.
    devices: &'a [Device],
    groups: Groups,
}

/// What a plan must hold.
#[derive(Clone, Copy)]
struct Demand {
    /// Of one context.
    pages: usize,
    /// Bytes that each device is supposed to have beyond its own.
    bonus: f64,
}

/// The first of `range` of which `holds` is true, as it is of all later ones, or else the end.
fn first_where(mut range: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if holds(middle) { range.start..middle } else { middle + 1..range.end };
    }
    range.start
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, settings: &'a Settings, devices: &'a [Device]) -> Self {
        Self { model, settings, devices, groups: Groups::default() }
    }

    pub fn plan(&self) -> Result<Plan, PlanError> {
        let (most, layers) = (self.model.spec().context, self.layers());
        if let Some(asked) = self.settings.context.filter(|&asked| asked > most) {
            return Err(PlanError::ContextTooLong { asked, most });
        }
        if self.imposed().is_some_and(|stages| stages.len() > layers) {
            return Err(PlanError::TooManyDevices { layers, devices: self.devices.len() });
        }
        self.fastest().ok_or_else(|| self.refusal())
    }

    /// The most that `--context` could be.
    pub fn largest_context(&self) -> usize {
        let most = self.model.spec().context;
        let too_many = |pages| !self.anything_fits(Demand { pages, bonus: 0.0 });
        most.min(PAGE_TOKENS * (first_where(1..most.div_ceil(PAGE_TOKENS) + 1, too_many) - 1))
    }

    fn layers(&self) -> usize {
        self.model.spec().layers.len()
    }

    /// The least and the most that a plan's context may be.
    fn contexts(&self) -> [usize; 2] {
        let most = self.model.spec().context.min(self.settings.most_context.unwrap_or(usize::MAX));
        self.settings
            .context
            .map_or([USEFUL_CONTEXT.max(self.settings.wanted_context).min(most), most], |asked| [asked; 2])
    }

    fn demand(&self) -> Demand {
        Demand { pages: self.contexts()[0].div_ceil(PAGE_TOKENS), bonus: 0.0 }
    }

    fn refusal(&self) -> PlanError {
        let all = Vec::from_iter(0..self.devices.len());
        if let Some([one, other]) = self.strangers(&all) {
            return PlanError::Unreachable(self.devices[one].name.clone(), self.devices[other].name.clone());
        }
        let enough =
            |mebibytes| self.anything_fits(Demand { bonus: mebibytes as f64 * MIB, ..self.demand() });
        let plenty = (0..32).map(|power| 1 << power).find(|&mebibytes| enough(mebibytes)).unwrap_or(0);
        let offered: f64 = all.iter().map(|&device| self.memory(device, &all)).sum();
        PlanError::DoesNotFit {
            context: self.contexts()[0],
            short: first_where(plenty / 2 + 1..plenty, enough) as u64,
            offered: (offered / MIB) as u64,
            devices: all.len(),
            fits: Some(self.largest_context()).filter(|&fits| fits > 0),
        }
    }
}
