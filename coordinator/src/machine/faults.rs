//! From a step's faults to incidents and their repair.

use tandem_step::Fault;

use super::health::Standing;
use super::{Action, Machine};
use crate::members::MemberId;
use crate::scheduler::{Oldest, PROBE};
use crate::{Incident, RequestError};

const KEPT_INCIDENTS: usize = 100;
pub(super) const REPLAN: &str = "the model is loaded again, and open requests are replayed";

/// Its word, and how grave it is: each repair also does what those below it would.
fn kind(fault: &Fault) -> (&'static str, u8) {
    match fault {
        Fault::Weights(_) => ("weights", 3),
        Fault::Cache(_) => ("cache", 2),
        Fault::State(_) => ("state", 2),
        Fault::Activations => ("activations", 1),
        Fault::Sum(_) => ("sum", 1),
        Fault::NotFinite(_) => ("not_finite", 0),
        Fault::Kernel { .. } => ("kernel", 0),
    }
}

impl Machine {
    fn next_incident(&self) -> u64 {
        self.status.incidents.last().map_or(1, |last| last.number + 1)
    }

    /// An incident that is not yet on record.
    pub(super) fn incident(
        &self,
        kind: &str,
        member: Option<MemberId>,
        cause: String,
        repair: &str,
    ) -> Incident {
        let member = member.and_then(|member| self.members.0.get(&member));
        Incident {
            number: self.next_incident(),
            time: self.now.as_secs(),
            kind: kind.into(),
            worker: member.map(|member| member.name.clone()).unwrap_or_default(),
            device: member.map(|member| member.device.id.clone()).unwrap_or_default(),
            layer: None,
            operation: String::new(),
            position: None,
            cause,
            repair: repair.into(),
        }
    }

    pub(super) fn record(&mut self, mut incident: Incident) -> Incident {
        incident.number = self.next_incident();
        let incidents = &mut self.status.incidents;
        incidents.push(incident.clone());
        incidents.drain(..incidents.len().saturating_sub(KEPT_INCIDENTS));
        self.actions.push(Action::Report(incident.clone()));
        incident
    }

    fn record_fault(&mut self, member: MemberId, fault: &Fault, step: &Oldest, repair: &str) -> Incident {
        let site = fault.site();
        let position =
            if let Fault::Kernel { position, .. } = fault { *position as usize } else { step.position };
        self.record(Incident {
            layer: site.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok()),
            operation: site.into(),
            position: Some(position),
            ..self.incident(kind(fault).0, Some(member), fault.to_string(), repair)
        })
    }

    /// Holds an incident against a device, and against the requests that it was running.
    pub(super) fn strike(&mut self, member: Option<MemberId>, incident: &Incident) {
        self.scheduler.set_back(incident);
        if let Some(member) = member.filter(|_| !self.settings.keep_failing_devices) {
            self.health.strike(member, &incident.cause, self.now);
        }
    }

    /// Takes the verdicts that the members of one stage gave on the oldest step in flight.
    pub(super) fn repair(&mut self, faults: Vec<(MemberId, Fault)>, step: &Oldest) {
        let mut last = self.condemn_kernels(&faults, step);
        let replaced = last.clone();
        let others = faults.iter().filter(|(_, fault)| !matches!(fault, Fault::Kernel { .. }));
        // The first of the gravest is the cause. If a void step's fault is real, it will come up again.
        let gravest = others.rev().max_by_key(|(_, fault)| kind(fault).1).filter(|_| !step.void);
        let mut reload = false;
        match gravest {
            Some((_, Fault::NotFinite(_))) if last.is_some() => (),
            Some(&(member, ref fault @ Fault::NotFinite(_))) => match self.scheduler.overflowed() {
                Some(PROBE) => {
                    let incident = last.insert(self.record_fault(member, fault, step, REPLAN));
                    self.strike(Some(member), incident);
                    reload = true;
                }
                Some(id) => {
                    let incident =
                        self.record_fault(member, fault, step, "its request has failed, as its replay did");
                    self.scheduler.fail(id, RequestError::Failed(incident.to_string()));
                    self.scheduler.rerun(&incident);
                    // It may be the device, and not the request.
                    self.probe();
                }
                None => {
                    let incident =
                        self.record_fault(member, fault, step, "its requests are replayed one by one");
                    self.scheduler.isolate();
                    self.scheduler.rerun(&incident);
                }
            },
            Some(&(member, ref fault)) => {
                let repair = match fault {
                    Fault::Weights(_) => REPLAN,
                    Fault::Cache(_) | Fault::State(_) => "its requests are replayed from their first token",
                    _ => "the step is run again",
                };
                let incident = last.insert(self.record_fault(member, fault, step, repair));
                self.strike(Some(member), incident);
                match fault {
                    Fault::Weights(_) => reload = true,
                    Fault::Cache(_) | Fault::State(_) => self.scheduler.rebuild(incident),
                    _ => self.scheduler.rerun(incident),
                }
            }
            None => (),
        }
        if replaced.is_some() {
            self.scheduler.rebuild_all(replaced.as_ref());
        }
        self.scheduler.discard();
        if let Some(incident) =
            last.filter(|_| reload || faults.iter().any(|&(member, _)| self.can_quarantine(member)))
        {
            self.replan(&incident);
        }
    }

    fn can_quarantine(&self, member: MemberId) -> bool {
        match self.health.standing(member) {
            Standing::Sound => false,
            Standing::Unreliable => {
                self.place().is_ok_and(|plan| plan.seats.iter().all(|seat| seat.member != member))
            }
            Standing::Broken => true,
        }
    }

    /// The workers have replaced any kernels among these. Returns the last incident, unless the step only repeats an earlier one's.
    fn condemn_kernels(&mut self, faults: &[(MemberId, Fault)], step: &Oldest) -> Option<Incident> {
        let earlier = self.plan()?.condemned.clone();
        let mut last = None;
        for &(member, ref fault) in faults {
            let Fault::Kernel { kernel, suspect_steps, .. } = fault else { continue };
            let mut phases =
                earlier.iter().filter(|(by, name, _)| *by == member && name == kernel).map(|old| old.2);
            if step.void && phases.clone().next().is_some() {
                continue;
            }
            let repair = "the plain kernel has taken its place, and all KV and state is made again";
            let incident = last.insert(self.record_fault(member, fault, step, repair));
            self.scheduler.condemn(*suspect_steps, incident);
            self.plan()?.condemned.push((member, kernel.clone(), step.phase));
            let beyond_repair = kernel.contains("plain") || phases.any(|phase| phase == step.phase);
            if beyond_repair && !self.settings.keep_failing_devices {
                self.health.condemn(member, &incident.cause, self.now);
            }
        }
        last
    }
}
