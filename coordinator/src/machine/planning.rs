//! When to make a plan, over whom, and when to give one up.

use std::time::Duration;

use super::faults::REPLAN;
use super::health::Standing;
use super::{Action, Failed, Life, Machine, Plan, SETTLE};
use crate::assignment::Placement;
use crate::members::{MemberId, Members};
use crate::{Incident, LinkStatus, PlanError, Quarantine, RequestError, Split, StartError, State};

/// How long open requests wait for workers, when the model does not fit on those that are left.
const PATIENCE: Duration = Duration::from_secs(60);
/// A better plan waits this long for the cluster to be idle.
const TAKE_UP: Duration = Duration::from_secs(60);
/// The most that a new plan may cost, of the old one's cost, to be worth loading.
const WORTH_LOADING: f64 = 0.9;
/// A step is lost after this long, and `STEP_SLACK` times what it should take.
const STEP_WAIT: Duration = Duration::from_secs(30);
const STEP_SLACK: f64 = 10.0;
/// A loading worker is stuck when it has been silent for this long, and so is a plan's first request.
const LOAD_WAIT: Duration = Duration::from_secs(600);

impl Machine {
    /// The best plan over the members in good standing, or failing that, over all that are not broken.
    pub(super) fn place(&self) -> Result<Placement, Option<PlanError>> {
        self.place_over(Standing::Sound).or_else(|_| self.place_over(Standing::Unreliable))
    }

    fn place_over(&self, worst: Standing) -> Result<Placement, Option<PlanError>> {
        let fit = self.members.0.iter().filter(|(id, _)| self.health.standing(**id) <= worst);
        let mut members = Members(fit.map(|(id, member)| (*id, member.clone())).collect());
        while !members.0.is_empty() {
            match (self.planner)(&members, self.next_plan, self.scheduler.needed_context()) {
                // A split that takes every worker must not end because one too many has joined.
                Err(PlanError::TooManyDevices { .. } | PlanError::Unreachable(..)) if self.served => {
                    members.0.pop_last();
                }
                plan => return plan.map_err(Some),
            }
        }
        Err(None)
    }

    /// Plans if that is possible, and otherwise says what is missing.
    pub(super) fn gather(&mut self) {
        // Once it has served, the cluster goes on with whoever is left.
        let awaited = self.settings.remote_workers.filter(|_| !self.served);
        let (joined, wanted) = (self.members.remote(), awaited.unwrap_or(0));
        let detail = if joined < wanted {
            format!("{joined} of {wanted} workers have joined")
        } else if self.members.0.len() < joined + self.settings.local_workers && !self.served {
            String::new()
        } else {
            match self.place() {
                Ok(placement) => return self.deploy(placement),
                Err(None) if self.members.0.is_empty() => "no worker has joined".into(),
                Err(None) => "every worker is quarantined".into(),
                Err(Some(error @ PlanError::DoesNotFit { .. })) if awaited.is_none() => {
                    format!("more workers are needed, as {error}")
                }
                Err(Some(error)) if self.served => error.to_string(),
                Err(Some(error)) => return self.actions.push(Action::Stop(error.into())),
            }
        };
        (self.life, self.status.detail) = (Life::Short, detail);
        self.list_members();
    }

    fn deploy(&mut self, placement: Placement) {
        let (id, seats) = (self.next_plan, &placement.seats);
        self.next_plan = id.wrapping_add(1);
        let first = self.members.0[&seats[0].member].address;
        self.actions.push(Action::Connect { plan: id, first, seats: seats.len() });
        self.actions
            .extend(seats.iter().map(|seat| Action::Order(seat.member, Some(seat.assignment.clone()))));
        (self.status.state, self.status.detail) = (State::Loading, "the model is loading".into());
        (self.status.context, self.status.reasons) = (placement.context, placement.reasons.clone());
        self.status.stages = seats.iter().map(|seat| seat.status.clone()).collect();
        // A device that hangs takes no more orders, which is how it is found.
        let wait = if self.stalled { STEP_WAIT } else { LOAD_WAIT };
        let loading = seats.iter().map(|seat| (seat.member, self.now + wait)).collect();
        self.life =
            Life::Planned(Plan { id, placement, loading, frames: 0, condemned: Vec::new(), better: None });
        self.list_members();
    }

    /// A loading worker has reported. Those that have all their weights may be waiting for it, so it stays due first.
    pub(super) fn heard_from(&mut self, member: MemberId) {
        let Life::Planned(plan) = &mut self.life else { return };
        for (seat, status) in plan.placement.seats.iter().zip(&self.status.stages) {
            let Some(due) = plan.loading.get_mut(&seat.member) else { continue };
            if seat.member == member {
                *due = self.now + LOAD_WAIT;
            } else if status.loaded_bytes >= status.weight_bytes {
                *due = self.now + LOAD_WAIT + SETTLE;
            }
        }
    }

    /// Gives up the plan, if there is one.
    fn halt(&mut self, incident: Option<&Incident>) {
        if let Life::Planned(plan) = std::mem::replace(&mut self.life, Life::Short) {
            self.actions.push(Action::Disconnect);
            self.actions.extend(plan.placement.seats.iter().map(|seat| Action::Order(seat.member, None)));
            self.scheduler.halt(incident);
        }
        (self.status.state, self.status.stages) = (State::Waiting, Vec::new());
        self.status.reasons.clear();
        self.status.detail = incident.map(Incident::to_string).unwrap_or_default();
    }

    pub(super) fn replan(&mut self, incident: &Incident) {
        self.halt(Some(incident));
        // A start goes on without a failing worker only if that is on another host and is not needed.
        let mut failing = self.members.0.keys().filter(|&&id| self.health.standing(id) != Standing::Sound);
        if !self.served
            && failing.any(|&id| !self.is_remote(Some(id)) || self.place_over(Standing::Sound).is_err())
        {
            return self.actions.push(Action::Stop(StartError::Load(incident.to_string())));
        }
        self.gather();
    }

    fn is_remote(&self, member: Option<MemberId>) -> bool {
        member.and_then(|member| self.members.0.get(&member)).is_some_and(|member| member.address.is_some())
    }

    pub(super) fn fail(&mut self, member: Option<MemberId>, cause: String) {
        self.fail_by(false, member, cause);
    }

    /// A worker or a link has failed. A worker that goes breaks its neighbours' links, and they may be the first
    /// to report, so blame waits a moment.
    pub(super) fn fail_by(&mut self, by_link: bool, member: Option<MemberId>, cause: String) {
        let Some(plan) = self.plan() else { return };
        let (id, seats) = (plan.id, plan.placement.seats.iter().map(|seat| seat.member).collect());
        let incident = self.incident("failure", member, cause, REPLAN);
        self.scheduler.set_back(&incident);
        self.halt(Some(&incident));
        let until = self.now + if self.served { self.pause } else { 5 * SETTLE };
        self.pause = (2 * self.pause).min(100 * SETTLE);
        self.life = Life::Settling(Failed { id, until, seats, member, incident, by_link });
    }

    pub(super) fn leave(&mut self, member: MemberId) {
        let seated = match &self.life {
            Life::Planned(plan) => plan.seat(member).is_some(),
            Life::Settling(Failed { seats, .. }) => seats.contains(&member),
            Life::Short => false,
        };
        let repair = "the model is loaded on the other workers, and open requests are replayed";
        let incident = self.incident("left", Some(member), "the worker has left the cluster".into(), repair);
        self.members.0.remove(&member);
        self.health.forget(member);
        if seated {
            let incident = self.record(incident);
            self.scheduler.set_back(&incident);
            self.replan(&incident);
        } else {
            self.review();
        }
    }

    /// The members, or their standing, have changed.
    pub(super) fn review(&mut self) {
        match &self.life {
            Life::Short => return self.gather(),
            Life::Settling(_) => (),
            Life::Planned(Plan { placement: old, better, .. }) => {
                let helps = |new: &Placement| match self.settings.split {
                    Split::Auto => {
                        new.cost <= old.cost * if new.context > old.context { 1.0 } else { WORTH_LOADING }
                    }
                    _ => new.seats.len() > old.seats.len(),
                };
                // Open requests may need all the context that they were promised.
                let due = |new: Placement| {
                    let soon = (self.now + TAKE_UP).min(better.unwrap_or(Duration::MAX));
                    if new.context < old.context { Duration::MAX } else { soon }
                };
                let new = self.place().ok();
                // Its reasons cover the workers that have joined since.
                if let Some(same) = new.as_ref().filter(|new| new.has_seats_of(old)) {
                    self.status.reasons.clone_from(&same.reasons);
                }
                let due = new.filter(helps).map(due);
                self.plan().into_iter().for_each(|plan| plan.better = due);
            }
        }
        self.list_members();
    }

    /// Acts on whatever has become due.
    pub(super) fn keep_time(&mut self) {
        if self.health.expire(self.now) {
            self.review();
        }
        let (now, idle) = (self.now, self.scheduler.is_idle());
        match &self.life {
            Life::Short if self.short_for >= PATIENCE => {
                let (seconds, detail) = (PATIENCE.as_secs(), &self.status.detail);
                let cause = format!("the cluster has been short of workers for {seconds} seconds: {detail}");
                self.scheduler.fail_queued(|_| true, &RequestError::Failed(cause));
            }
            Life::Settling(Failed { until, member, incident, .. })
                if now >= *until && !self.served && !self.is_remote(*member) =>
            {
                self.actions.push(Action::Stop(StartError::Load(incident.to_string())));
            }
            Life::Settling(Failed { until, member, incident, .. }) if now >= *until => {
                let (member, incident) = (*member, incident.clone());
                let incident = self.record(incident);
                self.strike(member, &incident);
                self.replan(&incident);
            }
            Life::Planned(plan) => {
                let stuck = plan.loading.iter().min_by_key(|(_, due)| **due).filter(|(_, due)| now >= **due);
                if let Some((&member, _)) = stuck {
                    let cause = "the worker is connected, but does not load its layers";
                    self.health.condemn(member, cause, now);
                    self.stall(Some(member), cause.into());
                } else if let Some(seconds) = self.overdue() {
                    self.stall(None, format!("a step has not come back in {seconds} seconds"));
                } else if plan.better.is_some_and(|due| now >= due || idle)
                    && self.status.state == State::Ready
                {
                    self.halt(None);
                    self.gather();
                }
            }
            _ => (),
        }
    }

    /// The seconds that the oldest step in flight has taken, if that is far too long.
    fn overdue(&self) -> Option<u64> {
        let (began, expected) = self.scheduler.awaited()?;
        let timed = self.status.state == State::Ready || self.stalled;
        let wait = if timed { STEP_WAIT } else { LOAD_WAIT } + Duration::from_secs_f64(STEP_SLACK * expected);
        (self.now >= began + wait).then(|| (self.now - began).as_secs())
    }

    fn stall(&mut self, member: Option<MemberId>, cause: String) {
        let incident = self.record(self.incident("stall", member, cause, REPLAN));
        self.scheduler.set_back(&incident);
        self.stalled = true;
        self.replan(&incident);
    }

    /// Brings the status's lists of workers up to date.
    fn list_members(&mut self) {
        let (mut spare, mut quarantined, mut links, mut new) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (&id, member) in &self.members.0 {
            let worker = member.name.clone();
            if let Some(link) = &member.link {
                links.push(LinkStatus {
                    worker: worker.clone(),
                    latency: link.latency,
                    bandwidth: link.bandwidth,
                });
            }
            match self.health.sentence(id).filter(|_| self.health.standing(id) != Standing::Sound) {
                _ if matches!(&self.life, Life::Planned(plan) if plan.seat(id).is_some()) => (),
                Some((cause, until)) => {
                    if self.status.quarantined.iter().all(|known| known.worker != worker) {
                        new.push((id, format!("the device keeps failing, last as {cause}")));
                    }
                    quarantined.push(Quarantine { worker, cause: cause.into(), until: until.as_secs() });
                }
                None => spare.push(worker),
            }
        }
        (self.status.spare, self.status.quarantined, self.status.links) = (spare, quarantined, links);
        for (id, cause) in new {
            self.record(self.incident(
                "quarantine",
                Some(id),
                cause,
                "it is left out of plans for ten minutes",
            ));
        }
    }
}
