//! All that knows the inside of a plan: members become the planner's devices, and its plan their assignments.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_model::{DrafterSpec, Model};
use tandem_proto::cluster::{self, Assignment};
use tandem_step::Limits;
use tandem_transport::URGENCY;

use crate::members::{Member, MemberId, Members};
use crate::planner::{Device, Link, Plan, Planner, Speed, host};
use crate::{PlanError, Settings};

/// For a worker that has not said: gigabit Ethernet.
const UNMEASURED: Link = Link { latency: 200e-6, bandwidth: 110e6 };
/// The most that a plan may cost, of the best one's cost, to make room for a prediction head.
const HEAD_PRICE: f64 = 1.05;

/// A plan as the rest of the coordinator sees it.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// One for each rank of each stage, in order. Steps go to the first.
    pub seats: Vec<Seat>,
    pub stages: usize,
    pub limits: Limits,
    pub context: usize,
    /// The last stage runs the model's prediction head.
    pub drafts: bool,
    /// Decode steps cross links so often that it pays to poll for them, and no stage needs the cores.
    pub urgent: bool,
    /// What the planner minimises, in seconds.
    pub cost: f64,
    pub speed: Speed,
    /// Sentences that say why the plan is as it is.
    pub reasons: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Seat {
    pub member: MemberId,
    pub assignment: Assignment,
    pub status: StageStatus,
}

/// One rank of one stage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StageStatus {
    pub worker: String,
    pub device: String,
    pub layers: Range<usize>,
    pub rank: usize,
    pub ranks: usize,
    /// Its part of those layers' weights.
    pub share: f64,
    /// As they are stored in the file, and how many of those have been loaded.
    pub weight_bytes: u64,
    pub loaded_bytes: u64,
    /// What the plan expects the device to hold: weights as it keeps them, three more parts, and their sum.
    pub held_weight_bytes: u64,
    pub kv_bytes: u64,
    pub state_bytes: u64,
    pub scratch_bytes: u64,
    pub planned_bytes: u64,
    /// What a plan may use, and what is left free beyond that.
    pub offered_bytes: u64,
    pub reserve_bytes: u64,
    /// What the device says that it holds, once it is ready.
    pub allocated_bytes: u64,
    /// The kernels that the device runs, as it reported them.
    pub kernels: Vec<String>,
}

pub(crate) struct Assigner {
    model: Arc<Model>,
    settings: Settings,
}

impl Placement {
    pub fn has_seats_of(&self, other: &Self) -> bool {
        let seat = |Seat { member, status, .. }: &Seat| (*member, status.layers.clone());
        self.seats.iter().map(seat).eq(other.seats.iter().map(seat))
    }
}

impl Assigner {
    pub fn new(model: Arc<Model>, settings: &Settings) -> Self {
        Self { model, settings: settings.clone() }
    }

    /// The best plan over some of `members`, of which there is at least one. Its assignments name it `id`. It holds
    /// the `needed` context if any plan does.
    pub fn place(&self, members: &Members, id: u64, needed: usize) -> Result<Placement, PlanError> {
        let wanting = |wanted_context| {
            Self::new(self.model.clone(), &Settings { wanted_context, ..self.settings.clone() })
                .place_head_if_cheap(members, id)
        };
        let (best, needed) = (wanting(0)?, needed.max(self.settings.wanted_context));
        Ok(if best.context < needed { wanting(needed).unwrap_or(best) } else { best })
    }

    fn place_head_if_cheap(&self, members: &Members, id: u64) -> Result<Placement, PlanError> {
        let plain = self.without_drafter().placement(members, id)?;
        let is_cheap = |Placement { cost, limits, .. }: &Placement| {
            *cost <= HEAD_PRICE * plain.cost
                && 2 * limits.slots >= plain.limits.slots
                && 2 * limits.snapshots >= plain.limits.snapshots
        };
        Ok(self.drafter().and_then(|_| self.placement(members, id).ok()).filter(is_cheap).unwrap_or(plain))
    }

    fn placement(&self, members: &Members, id: u64) -> Result<Placement, PlanError> {
        let devices = devices(members);
        let planner = Planner::new(&self.model, &self.settings, &devices);
        let plan = planner.plan()?;
        let seats = self.seats(&planner, &plan, members, id);
        let on_cards = seats.iter().all(|seat| members.0[&seat.member].device.is_card);
        Ok(Placement {
            urgent: on_cards && plan.stages.len() > 1 && plan.speed.decode(0) > URGENCY.as_secs_f64().recip(),
            seats,
            stages: plan.stages.len(),
            limits: plan.limits,
            context: plan.context,
            drafts: self.drafter().is_some(),
            cost: plan.speed.request_seconds(),
            speed: plan.speed,
            reasons: planner.reasons(&plan),
        })
    }

    pub fn largest_context(&self, members: &Members) -> usize {
        Planner::new(&self.model, &self.without_drafter().settings, &devices(members)).largest_context()
    }

    fn drafter(&self) -> Option<DrafterSpec> {
        self.model.drafter().filter(|_| self.settings.speculate)
    }

    fn without_drafter(&self) -> Self {
        Self::new(self.model.clone(), &Settings { speculate: false, ..self.settings.clone() })
    }

    fn seats(&self, planner: &Planner, plan: &Plan, members: &Members, id: u64) -> Vec<Seat> {
        let all = in_order(members);
        let used = Vec::from_iter(plan.stages.iter().flat_map(|stage| stage.group.devices.clone()));
        let address = |&device: &usize| all[device].1.address.map(|it| it.to_string()).unwrap_or_default();
        let mut seats = Vec::new();
        for stage in &plan.stages {
            let (group, first) = (&stage.group, seats.len());
            for (rank, &device) in group.devices.iter().enumerate() {
                let (&member, Member { name, device: about, .. }) = all[device];
                let shard = self.model.shard(&group.parts.division, stage.layers.clone(), rank);
                let memory = group.memory(rank, &stage.layers, &plan.limits);
                let drafter = self.drafter().filter(|_| rank == 0 && shard.head().is_some());
                let pieces = shard.pieces().into_iter().chain(drafter.iter().flat_map(DrafterSpec::pieces));
                let status = StageStatus {
                    worker: name.clone(),
                    device: format!("{} ({})", about.id, about.description),
                    layers: stage.layers.clone(),
                    rank,
                    ranks: shard.ranks,
                    weight_bytes: pieces.map(|piece| self.model.piece_bytes(&piece)).sum(),
                    share: group.share(rank, &stage.layers),
                    held_weight_bytes: memory.weights as u64,
                    kv_bytes: memory.kv as u64,
                    state_bytes: memory.state as u64,
                    scratch_bytes: memory.scratch as u64,
                    planned_bytes: memory.total() as u64,
                    offered_bytes: planner.memory(device, &used) as u64,
                    reserve_bytes: about.reserve,
                    ..StageStatus::default()
                };
                let work = (shard, plan.limits, self.settings.kv, self.settings.verify, drafter.is_some());
                let assignment = Assignment {
                    plan: id,
                    stage: first as u32,
                    work: postcard::to_vec(&work).expect("it is plain data").into(),
                    next_address: used.get(first + group.devices.len()).map(address).unwrap_or_default(),
                    rank_addresses: group.devices.iter().map(address).collect(),
                };
                seats.push(Seat { member, assignment, status });
            }
        }
        seats
    }
}

/// In the order of joining. Those of this process join at the same time, and are taken by their numbered names.
fn in_order(members: &Members) -> Vec<(&MemberId, &Member)> {
    let mut all = Vec::from_iter(&members.0);
    all.sort_by_key(|(_, Member { address, name, .. })| {
        address.map(|_| ()).map_or(Ok((name.len(), name)), Err)
    });
    all
}

fn devices(members: &Members) -> Vec<Device> {
    let all = Vec::from_iter(in_order(members).into_iter().map(|(_, member)| member));
    let link = |link: Option<cluster::Link>| {
        let link = link.filter(|link| link.latency >= 0.0 && link.bandwidth > 0.0);
        link.map_or(UNMEASURED, |cluster::Link { latency, bandwidth }| Link { latency, bandwidth })
    };
    let device = |(index, &member): (usize, &&Member)| {
        let own = &member.device;
        let first =
            |same: &dyn Fn(&Member) -> bool| all.iter().position(|other| same(other)).unwrap_or(index);
        let named = |name: &str, other: &str| !name.is_empty() && name == other;
        // A worker on the coordinator's host may have joined by a LAN address.
        let near = |other: &Member| {
            host(other.address) == host(member.address) || named(&own.hardware, &other.device.hardware)
        };
        // Load only ever lowers a measurement, so devices of one description all count as the fastest of them.
        let alike = all.iter().filter(|other| other.device.description == own.description);
        let bandwidth = alike.map(|other| other.device.bandwidth).fold(0.0, f64::max);
        Device {
            name: member.name.clone(),
            memory: own.memory as f64,
            pool: first(&|it| named(&own.memory_pool, &it.device.memory_pool) && near(it)),
            hardware: first(&|other| named(&own.hardware, &other.device.hardware)),
            backend: first(&|other| other.device.sizes == own.sizes),
            part: own.part,
            is_card: own.is_card,
            bandwidth,
            compute: own.compute.max(bandwidth),
            prefill_rows: own.prefill_rows as usize,
            sizes: postcard::from_bytes(&own.sizes).unwrap_or_default(),
            address: member.address,
            network: link(member.link),
            bus: link(own.bus),
        }
    };
    all.iter().enumerate().map(device).collect()
}
