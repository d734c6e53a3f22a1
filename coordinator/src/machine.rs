//! The coordinator as a state machine: inputs and the time go in, and actions come out. It does no I/O.
//!
//! It waits for workers, plans, has the plan loaded and proved, serves, and plans again when that breaks.
//! Requests belong to the scheduler, and outlive plans.

mod faults;
mod health;
mod planning;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use tandem_proto::cluster::failure::Site;
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Assignment, Failure};
use tandem_step::{Limits, Phase, Sampling};
use tandem_transport::{Cargo, Frame};

use self::health::Health;
use crate::assignment::Placement;
use crate::members::{Member, MemberId, Members};
use crate::scheduler::{PROBE, RequestId, Scheduler, Shape};
use crate::{
    Event, Incident, PlanError, Request, RequestError, Settings, Speed, StartError, State, Status, Totals,
};

/// After a failure, so that the news of a dead worker arrives before another is blamed.
const SETTLE: Duration = Duration::from_millis(100);
/// Speeds are taken over this many seconds.
const SPEED_WINDOW: usize = 5;

/// The best plan over some of the members, given the number that it is to have and the context that requests need.
pub(crate) type Planner = Box<dyn Fn(&Members, u64, usize) -> Result<Placement, PlanError> + Send>;

pub(crate) enum Input {
    Joined(MemberId, Member),
    Reported(MemberId, Kind),
    Left(MemberId),
    /// The oldest step in flight has been through every stage.
    Returned(Cargo),
    /// The link to the first seat has failed, or the one from the last.
    Unlinked {
        first: bool,
        cause: String,
    },
    /// The client has gone.
    Cancelled(RequestId),
    /// Only time has passed. It should come several times a second.
    Tick,
}

pub(crate) enum Action {
    /// With no assignment, the worker frees its device.
    Order(MemberId, Option<Assignment>),
    /// Opens a plan's links: to its first seat, and from its last.
    Connect {
        plan: u64,
        first: Option<SocketAddr>,
        seats: usize,
    },
    /// Closes them. Nothing more may come from them.
    Disconnect,
    Send(Frame),
    /// An error, or an event with `finish`, is a request's last.
    Tell(RequestId, Result<Event, RequestError>),
    Report(Incident),
    Stop(StartError),
}

enum Life {
    /// There are too few workers for a plan.
    Short,
    Settling(Failed),
    Planned(Plan),
}

/// A plan that has failed. `member` is blamed, unless one of the `seats` turns out to have left.
struct Failed {
    id: u64,
    until: Duration,
    seats: Vec<MemberId>,
    member: Option<MemberId>,
    incident: Incident,
    /// Only a link is known to have broken, which may be the effect of a device's failure.
    by_link: bool,
}

/// A plan that has been handed out.
struct Plan {
    id: u64,
    placement: Placement,
    /// The members that are not ready yet, and when each must next be heard from.
    loading: BTreeMap<MemberId, Duration>,
    frames: u64,
    /// The kernels that have failed audits.
    condemned: Vec<(MemberId, String, Phase)>,
    /// When a better plan replaces it, if the cluster is not idle before.
    better: Option<Duration>,
}

impl Plan {
    fn seat(&self, member: MemberId) -> Option<usize> {
        self.placement.seats.iter().position(|seat| seat.member == member)
    }
}

pub(crate) struct Machine {
    settings: Settings,
    planner: Planner,
    /// What does not depend on the plan.
    model: Shape,
    /// Since 1970.
    now: Duration,
    life: Life,
    members: Members,
    health: Health,
    scheduler: Scheduler,
    status: Status,
    actions: Vec<Action>,
    next_plan: u64,
    last_request: RequestId,
    /// Whether any plan has been ready.
    served: bool,
    /// The time with too few workers, since a plan was last ready.
    short_for: Duration,
    /// Since the last plan that was ready, a step was lost.
    stalled: bool,
    /// Between a failure and the next plan. It grows while plans keep failing.
    pause: Duration,
    /// One for each of the last seconds.
    samples: VecDeque<(Duration, Totals)>,
}

impl Machine {
    /// Plans are numbered from `first_plan`, which should differ from any other coordinator's.
    pub fn new(settings: Settings, planner: Planner, vocab: usize, recurrent: bool, first_plan: u64) -> Self {
        let mut machine = Self {
            model: Shape { vocab, recurrent, speculate: settings.speculate, ..Shape::default() },
            status: Status { model: settings.name.clone(), verify: settings.verify, ..Status::default() },
            settings,
            planner,
            now: Duration::ZERO,
            life: Life::Short,
            members: Members::default(),
            health: Health::default(),
            scheduler: Scheduler::new(),
            actions: Vec::new(),
            next_plan: first_plan,
            last_request: PROBE,
            served: false,
            short_for: Duration::ZERO,
            stalled: false,
            pause: SETTLE,
            samples: VecDeque::new(),
        };
        machine.gather();
        machine
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    fn plan(&mut self) -> Option<&mut Plan> {
        if let Life::Planned(plan) = &mut self.life { Some(plan) } else { None }
    }

    /// Queues a request, or says why it is refused. While a plan is being replaced, requests wait.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, RequestError> {
        if !self.served || matches!(self.life, Life::Short) {
            return Err(RequestError::Unavailable(self.status.detail.clone()));
        }
        self.last_request += 1;
        self.scheduler.submit(self.last_request, request).map(|()| self.last_request)
    }

    fn advance(&mut self, now: Duration) {
        if matches!(self.life, Life::Short) {
            self.short_for += now.saturating_sub(self.now);
        }
        self.now = now;
    }

    pub fn take(&mut self, input: Input, now: Duration) {
        self.advance(now);
        match input {
            Input::Joined(id, member) => {
                self.members.add(id, member);
                self.review();
            }
            Input::Reported(id, report) => self.follow(id, report),
            Input::Left(id) => self.leave(id),
            Input::Returned(cargo) => self.receive(cargo),
            Input::Unlinked { first, cause } => {
                let seats = self.plan().map_or(&[][..], |plan| &plan.placement.seats);
                let member = if first { seats.first() } else { seats.last() }.map(|seat| seat.member);
                let way = if first { "to" } else { "back from" };
                self.fail_by(true, member, format!("on the way {way} it, {cause}"));
            }
            Input::Cancelled(id) => self.scheduler.cancel(id),
            Input::Tick => {
                self.keep_time();
                self.measure_speed();
            }
        }
    }

    /// Fills the pipeline, and returns all that there is to do.
    pub fn actions(&mut self, now: Duration) -> Vec<Action> {
        self.advance(now);
        while let Life::Planned(plan) = &mut self.life
            && let Some(step) = self.scheduler.next_step(now)
        {
            let urgent = plan.placement.urgent && step.phase == Phase::Decode;
            let (number, cargo) = (plan.frames, Cargo::Step(step));
            self.actions.push(Action::Send(Frame { number, cargo, rows: Vec::new(), rows_sum: 0, urgent }));
            plan.frames += 1;
        }
        for (id, event) in std::mem::take(&mut self.scheduler.events) {
            match event {
                event if id != PROBE => self.actions.push(Action::Tell(id, event)),
                Ok(Event { finish: None, .. }) => (),
                Ok(_) => self.become_ready(),
                Err(error) => self.fail(None, error.to_string()),
            }
        }
        (self.status.load, self.status.totals) = (self.scheduler.load(), self.scheduler.totals);
        std::mem::take(&mut self.actions)
    }

    fn follow(&mut self, member: MemberId, report: Kind) {
        if let Kind::Failure(failure) = report {
            return self.hear_of(member, failure);
        }
        let Some((id, seat)) = self.plan().and_then(|plan| Some((plan.id, plan.seat(member)?))) else {
            return;
        };
        match report {
            Kind::Progress(progress) if progress.plan == id => {
                self.status.stages[seat].loaded_bytes = progress.loaded_bytes;
                self.heard_from(member);
            }
            Kind::Kernels(kernels) if kernels.plan == id => self.status.stages[seat].kernels = kernels.names,
            Kind::Ready(ready) if ready.plan == id => {
                self.status.stages[seat].allocated_bytes = ready.allocated_bytes;
                self.loaded(member);
            }
            _ => (),
        }
    }

    fn hear_of(&mut self, member: MemberId, failure: Failure) {
        let (site, Failure { plan: id, cause, .. }) = (failure.site(), failure);
        match &self.life {
            Life::Planned(plan) if plan.id == id => {
                let seats = &plan.placement.seats;
                let Some(seat) = plan.seat(member) else { return };
                // Each worker has shown that it can send, by joining, but not that it can be reached.
                match seats.get(seat + seats[seat].status.ranks.max(1)).filter(|_| site == Site::NextLink) {
                    Some(next) => self.fail_by(true, Some(next.member), format!("on the way to it, {cause}")),
                    None => self.fail_by(site != Site::Device, Some(member), cause),
                }
            }
            Life::Settling(failed) if failed.id == id && failed.by_link && site == Site::Device => {
                let incident = self.incident("failure", Some(member), cause, faults::REPLAN);
                if let Life::Settling(failed) = &mut self.life {
                    (failed.member, failed.incident, failed.by_link) = (Some(member), incident, false);
                }
            }
            _ => (),
        }
    }

    fn loaded(&mut self, member: MemberId) {
        let model = self.model;
        let Some(plan) = self.plan() else { return };
        if plan.loading.remove(&member).is_some() && plan.loading.is_empty() {
            let Placement {
                stages, context, drafts, limits: Limits { rows, pages, slots, snapshots }, ..
            } = plan.placement;
            self.scheduler.resume(Shape { stages, rows, pages, slots, snapshots, context, drafts, ..model });
            self.probe();
        }
    }

    /// Sends a token round in each phase, which proves the links and times the stages.
    fn probe(&mut self) {
        self.scheduler.cancel(PROBE);
        if let Err(error) = self.scheduler.submit(PROBE, Request::new(vec![0], Some(2), Sampling::GREEDY)) {
            self.fail(None, error.to_string());
        }
    }

    fn become_ready(&mut self) {
        if self.plan().is_some_and(|plan| plan.loading.is_empty()) {
            (self.served, self.stalled, self.short_for, self.pause) = (true, false, Duration::ZERO, SETTLE);
            (self.status.state, self.status.detail) = (State::Ready, String::new());
        }
    }

    fn receive(&mut self, cargo: Cargo) {
        let Life::Planned(plan) = &self.life else { return };
        let seats = &plan.placement.seats;
        let last = seats.last().map(|seat| seat.member);
        match (cargo, self.scheduler.oldest()) {
            (Cargo::Sampled(sampled, drafts), _) => {
                let before = self.scheduler.totals.generated_tokens;
                if self.scheduler.complete(sampled, drafts, self.now) {
                    if self.scheduler.totals.generated_tokens > before {
                        self.health.credit(|member| plan.seat(member).is_some());
                    }
                    return;
                }
            }
            (Cargo::Faulted(faults), Some(step)) if !faults.is_empty() => {
                let seated = |(seat, fault)| Some((seats.get(seat as usize)?.member, fault));
                if let Some(faults) = faults.into_iter().map(seated).collect() {
                    return self.repair(faults, &step);
                }
            }
            _ => (),
        }
        self.fail(last, "its result does not match the step".into());
    }

    fn measure_speed(&mut self) {
        if self.samples.back().is_some_and(|(time, _)| self.now < *time + Duration::from_secs(1)) {
            return;
        }
        let totals = self.scheduler.totals;
        if let Some(&(time, old)) = self.samples.front() {
            let rate = |tokens: u64| tokens as f64 / (self.now - time).as_secs_f64();
            self.status.speed = Speed {
                prefill_tok_s: rate(totals.prompt_tokens - old.prompt_tokens),
                decode_tok_s: rate(totals.generated_tokens - old.generated_tokens),
            };
        }
        self.samples.push_back((self.now, totals));
        self.samples.drain(..self.samples.len().saturating_sub(SPEED_WINDOW));
    }
}
