//! All that knows the inside of a plan: members become the planner's devices, and its plan their assignments.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_model::Model;
use tandem_proto::cluster::{Assignment, Device};
use tandem_step::Limits;

use crate::members::{Member, MemberId, Members};
use crate::planner::{self, Needs, plan};
use crate::{PlanError, Settings};

/// A plan as the rest of the coordinator sees it.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// One for each rank of each stage, in order. Steps go to the first.
    pub seats: Vec<Seat>,
    pub stages: usize,
    pub limits: Limits,
    pub context: usize,
    /// What the planner minimises, in seconds.
    pub cost: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Seat {
    pub member: MemberId,
    pub assignment: Assignment,
    pub status: StageStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StageStatus {
    pub worker: String,
    pub device: String,
    pub layers: Range<usize>,
    pub weight_bytes: u64,
    pub loaded_bytes: u64,
    pub kv_bytes: u64,
    /// The kernels that the device runs, as it reported them.
    pub kernels: Vec<String>,
}

pub(crate) struct Assigner {
    model: Arc<Model>,
    needs: Needs,
    settings: Settings,
}

impl Assigner {
    pub fn new(model: Arc<Model>, settings: &Settings) -> Self {
        Self { needs: Needs::of(&model, settings), model, settings: settings.clone() }
    }

    /// The best plan over some of `members`, of which there is at least one. Its assignments name it `id`.
    pub fn place(&self, members: &Members, id: u64) -> Result<Placement, PlanError> {
        let (devices, all) = (devices(members), Vec::from_iter(&members.0));
        let plan = plan(&self.needs, &devices, self.settings.split, self.settings.context)?;
        let chosen: Vec<&Member> = plan.stages.iter().map(|stage| all[stage.device].1).collect();
        if let Some([from, to]) = chosen.array_windows().find(|[from, to]| !reaches(from, to)) {
            return Err(PlanError::Unreachable(from.name.clone(), to.name.clone()));
        }
        let seat = |(index, stage): (usize, &planner::Stage)| {
            let (member, next) = (chosen[index], chosen.get(index + 1).and_then(|next| next.address));
            let shard = tandem_model::Shard::whole(self.model.spec(), stage.layers.clone());
            let work = (shard, plan.limits, self.settings.kv, self.settings.verify);
            let assignment = Assignment {
                plan: id,
                stage: index as u32,
                work: postcard::to_stdvec(&work).expect("it is plain data").into(),
                next_address: next.map(|address| address.to_string()).unwrap_or_default(),
            };
            let status = StageStatus {
                worker: member.name.clone(),
                device: format!("{} ({})", member.device.id, member.device.description),
                layers: stage.layers.clone(),
                weight_bytes: self.model.weight_bytes(stage.layers.clone()),
                kv_bytes: self.needs.kv_bytes(stage.layers.clone(), plan.limits.pages),
                ..StageStatus::default()
            };
            Seat { member: *all[stage.device].0, assignment, status }
        };
        Ok(Placement {
            seats: plan.stages.iter().enumerate().map(seat).collect(),
            stages: plan.stages.len(),
            limits: plan.limits,
            context: plan.context,
            cost: planner::cost(&self.needs, &devices, &plan.stages),
        })
    }
}

/// A worker that joined over loopback listens nowhere else.
fn reaches(from: &Member, to: &Member) -> bool {
    from.address.zip(to.address).is_none_or(|(from, to)| from.ip().is_loopback() == to.ip().is_loopback())
}

/// `None` for the coordinator's own host.
fn host(member: &Member) -> Option<IpAddr> {
    member.address.map(|address| address.ip()).filter(|host| !host.is_loopback())
}

/// The devices to plan with, in the order of joining. Workers that draw on the same memory divide it.
/// Load only ever lowers a measurement, so devices of one description all count as the fastest of them.
fn devices(members: &Members) -> Vec<planner::Device> {
    let device = |member: &Member| {
        let Device { memory_pool, memory, description, weight_growth, prefill_rows, .. } = &member.device;
        let shares =
            |other: &&Member| host(other) == host(member) && other.device.memory_pool == *memory_pool;
        let sharers = if memory_pool.is_empty() { 1 } else { members.0.values().filter(shares).count() };
        let alike = members.0.values().filter(|other| other.device.description == *description);
        planner::Device {
            memory: memory / sharers as u64,
            bandwidth: alike.map(|other| other.device.bandwidth).fold(0.0, f64::max),
            weight_growth: *weight_growth,
            prefill_rows: *prefill_rows as usize,
            remote: member.address.is_some(),
        }
    };
    members.0.values().map(device).collect()
}
