//! Undoes what a fault may have touched. There is one way back: a request gives up its slot and pages, and
//! starts again from what the prefix cache still has.

use std::collections::HashSet;

use tandem_step::Phase;

use super::{Flight, RequestId, Scheduler};
use crate::{Incident, RequestError};

/// A request that is in this many failed steps in a row may be what causes them.
const MOST_SETBACKS: u32 = 8;
/// Incidents that are kept for a client between two of its tokens.
const MOST_INCIDENTS: usize = 16;

/// The oldest step in flight.
pub(crate) struct Oldest {
    pub phase: Phase,
    /// Of its first row.
    pub position: usize,
    /// It followed a faulted step, so it may have read what was never written.
    pub void: bool,
}

impl Flight {
    fn requests(&self) -> impl Iterator<Item = RequestId> {
        self.parts.iter().filter_map(|part| part.request)
    }
}

impl Scheduler {
    pub fn oldest(&self) -> Option<Oldest> {
        let Flight { phase, parts, void, .. } = self.flights.front()?;
        Some(Oldest { phase: *phase, position: parts[0].rows.start, void: *void })
    }

    /// Drops the oldest step, which came back with a fault.
    pub fn discard(&mut self) {
        self.faulted.extend(self.flights.pop_front().map(|flight| flight.number));
        self.faulted.drain(..self.faulted.len().saturating_sub(1024));
    }

    fn in_oldest(&self) -> Vec<RequestId> {
        self.flights.front().into_iter().flat_map(Flight::requests).collect()
    }

    /// Holds an incident against the requests of the oldest step.
    pub fn set_back(&mut self, incident: &Incident) {
        for id in self.in_oldest() {
            let Some(history) = self.running_mut(id).map(|running| &mut running.job.history) else {
                continue;
            };
            history.setbacks += 1;
            if history.setbacks >= MOST_SETBACKS {
                let cause =
                    format!("this request was stopped after {MOST_SETBACKS} repairs in a row: {incident}");
                self.fail(id, RequestError::Failed(cause));
            }
        }
    }

    /// Gives up the steps in flight. Their requests start again, as do those that `also` picks.
    fn replay(&mut self, incident: Option<&Incident>, also: impl Fn(&super::Running) -> bool) {
        let touched: Vec<_> = self.flights.iter().flat_map(Flight::requests).collect();
        for flight in &mut self.flights {
            flight.void = true;
            flight.snapshots.drain(..).for_each(|taken| self.prefixes.snapshots.release(taken.entry.place));
        }
        for index in (0..self.running.len()).rev() {
            let running = &mut self.running[index];
            if touched.contains(&running.job.id) || also(running) {
                let incidents = &mut running.job.history.incidents;
                incidents.extend(incident.filter(|_| incidents.len() < MOST_INCIDENTS).cloned());
                self.requeue(index);
            }
        }
    }

    /// For a fault in the oldest step's own values.
    pub fn rerun(&mut self, incident: &Incident) {
        self.replay(Some(incident), |_| false);
    }

    /// For a fault somewhere in the KV or the state that the oldest step read.
    pub fn rebuild(&mut self, incident: &Incident) {
        let readers = self.in_oldest();
        let readers = self.running.iter().filter(|running| readers.contains(&running.job.id));
        let pages: HashSet<_> = readers.clone().flat_map(|running| running.pages.clone()).collect();
        let keys: Vec<_> = readers.flat_map(|running| running.job.keys.clone()).collect();
        self.replay(Some(incident), |running| running.pages.iter().any(|page| pages.contains(page)));
        for key in &keys {
            self.prefixes.pages.forget(key);
            self.prefixes.snapshots.forget(key);
        }
    }

    pub fn rebuild_all(&mut self, incident: Option<&Incident>) {
        self.replay(incident, |_| true);
        self.prefixes.pages.forget_all();
        self.prefixes.snapshots.forget_all();
    }

    /// The request to which the oldest step's value that is not finite belongs, if this was its replay.
    pub fn overflowed(&mut self) -> Option<RequestId> {
        self.in_oldest()
            .into_iter()
            .find(|&id| self.running_mut(id).is_some_and(|running| running.is_alone()))
    }

    /// Has each request of the oldest step replay by itself, to show whether a value that is not finite is its own.
    pub fn isolate(&mut self) {
        for part in self.flights.front().into_iter().flat_map(|flight| &flight.parts) {
            let running = self.running.iter_mut().find(|running| Some(running.job.id) == part.request);
            running.into_iter().for_each(|running| running.job.history.alone_until = part.rows.end);
        }
    }

    /// Ends the requests whose clients have tokens that a kernel of the oldest step's phase may have had a part
    /// in, during the `suspect_steps` before it.
    pub fn condemn(&mut self, suspect_steps: u64, incident: &Incident) {
        let Some(&Flight { number, phase, .. }) = self.flights.front() else { return };
        // A stage does not count the steps that had faulted before they reached it.
        let first = (self.faulted.iter().rev())
            .fold(number.saturating_sub(suspect_steps), |first, &step| {
                first.saturating_sub(u64::from(step >= first))
            })
            .max(self.first_step);
        let jobs = self.running.iter().map(|running| &running.job).chain(&self.queue);
        let tainted =
            jobs.filter(|job| job.history.computed[phase as usize].min(job.history.released) >= first);
        for id in Vec::from_iter(tainted.map(|job| job.id)) {
            let cause = format!("the last tokens of this answer may be wrong: {incident}");
            self.fail(id, RequestError::Failed(cause));
        }
    }
}
