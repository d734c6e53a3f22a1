//! A loaded plan at work: the scheduler between its clients and its links.

use std::collections::HashMap;
use std::time::Instant;

use metrics::{counter, gauge, histogram};
use tandem_step::{Fault, Phase};
use tandem_transport::{Cargo, Frame, Outlet};
use tokio::sync::mpsc;

use crate::scheduler::{RequestId, Scheduler};
use crate::{Event, Generation, Load, Request, RequestError};

struct Client {
    events: mpsc::UnboundedSender<Result<Event, RequestError>>,
    /// Until its first token.
    waiting_since: Option<Instant>,
}

pub(crate) struct Serving {
    scheduler: Scheduler,
    outlet: Outlet,
    /// Each stage's worker and device, for blame.
    stages: Vec<String>,
    clients: HashMap<RequestId, Client>,
    sent: u64,
}

pub(crate) fn record(load: Load) {
    gauge!("tandem_requests_running").set(load.running as f64);
    gauge!("tandem_requests_queued").set(load.queued as f64);
    gauge!("tandem_kv_pages_used").set(load.pages_used as f64);
    gauge!("tandem_kv_pages").set(load.pages as f64);
}

impl Serving {
    pub fn new(scheduler: Scheduler, outlet: Outlet, stages: Vec<String>) -> Self {
        Self { scheduler, outlet, stages, clients: HashMap::new(), sent: 0 }
    }

    pub fn submit(&mut self, request: Request) -> Result<Generation, RequestError> {
        let id = self.scheduler.submit(request)?;
        let (events, generation) = mpsc::unbounded_channel();
        self.clients.insert(id, Client { events, waiting_since: Some(Instant::now()) });
        Ok(generation)
    }

    /// Drops requests whose clients have gone, and fills the pipeline.
    pub fn pump(&mut self) -> Load {
        for (id, _) in self.clients.extract_if(|_, client| client.events.is_closed()) {
            self.scheduler.cancel(id);
        }
        while let Some(step) = self.scheduler.next_step() {
            if step.phase == Phase::Prefill {
                counter!("tandem_prompt_tokens_total").increment(step.rows() as u64);
            }
            self.outlet.send(Frame {
                number: self.sent,
                cargo: Cargo::Step(step),
                rows: Vec::new(),
                rows_sum: 0,
            });
            self.sent += 1;
        }
        let load = self.scheduler.load();
        record(load);
        load
    }

    /// Takes a step that has been through every stage. An error means that the plan cannot go on.
    pub fn receive(&mut self, frame: Frame) -> Result<(), String> {
        let malformed = || "the last stage sent a result that does not match its step".to_owned();
        match frame.cargo {
            Cargo::Sampled(sampled) => {
                self.scheduler
                    .complete(sampled)
                    .ok_or_else(malformed)?
                    .into_iter()
                    .for_each(|(id, event)| self.release(id, event));
                Ok(())
            }
            Cargo::Faulted { seat: stage, faults } => {
                self.condemn(self.stages.get(stage as usize).ok_or_else(malformed)?.clone(), &faults)
            }
            Cargo::Step(_) => Err(malformed()),
        }
    }

    fn release(&mut self, id: RequestId, event: Event) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        counter!("tandem_generated_tokens_total").increment(1);
        if let Some(since) = client.waiting_since.take() {
            histogram!("tandem_time_to_first_token_seconds").record(since.elapsed());
        }
        let finished = event.finish.is_some();
        client.events.send(Ok(event)).ok();
        if finished {
            self.clients.remove(&id);
        }
    }

    fn condemn(&mut self, culprit: String, faults: &[Fault]) -> Result<(), String> {
        counter!("tandem_incidents_total").increment(1);
        let cause = format!(
            "on {culprit}, {}",
            faults.iter().map(Fault::to_string).collect::<Vec<_>>().join(", and ")
        );
        // An overflow stays within its step's requests. Damaged memory does not.
        if !matches!(faults, [Fault::NotFinite(_)]) {
            return Err(cause);
        }
        tracing::error!("{cause}");
        for client in self.scheduler.abandon().iter().filter_map(|id| self.clients.remove(id)) {
            client.events.send(Err(RequestError::Failed(cause.clone()))).ok();
        }
        Ok(())
    }

    pub fn fail_all(self, cause: &str) {
        for client in self.clients.into_values() {
            client.events.send(Err(RequestError::Failed(cause.into()))).ok();
        }
    }
}
