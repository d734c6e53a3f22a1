//! The shell around the state machine: it has the channels, the links and the clock.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tandem_model::Model;
use tandem_proto::cluster::Order;
use tandem_transport::{Inbox, LinkError, Mailbox, Node, Outlet};
use tokio::sync::{mpsc, watch};
use tokio::time::MissedTickBehavior;

use crate::assignment::Assigner;
use crate::machine::{Action, Input, Machine};
use crate::members::{MemberId, News, Orders};
use crate::scheduler::RequestId;
use crate::{Command, Coordinator, Door, Event, PlanError, RequestError, Settings, Status, meters};

const TICK: Duration = Duration::from_millis(50);

/// Why a cluster never became ready.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error("{0}")]
    Load(String),
}

/// The future is the coordinator itself. Once it has been ready, it runs for as long as it is polled.
pub fn start(
    model: Arc<Model>,
    settings: Settings,
    node: Node,
) -> (Coordinator, Door, impl Future<Output = Result<!, StartError>>) {
    let (command_sender, commands) = mpsc::channel(64);
    let (news_sender, news) = mpsc::unbounded_channel();
    let (spec, assigner) = (model.spec(), Assigner::new(model.clone(), &settings));
    let recurrent = spec.layers.iter().any(|layer| matches!(layer.mixer, tandem_model::Mixer::Delta(_)));
    let planner = Box::new(move |members: &_, id, needed| assigner.place(members, id, needed));
    let machine = Machine::new(settings, planner, spec.vocab, recurrent, fastrand::u64(..));
    let status = watch::Sender::new(machine.status().clone());
    let handle = Coordinator::new(command_sender, status.subscribe());
    let driver = Driver {
        machine,
        node,
        status,
        start: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
        orders: HashMap::new(),
        clients: HashMap::new(),
        links: None,
    };
    (handle, Door::new(model, news_sender), driver.run(commands, news))
}

struct Driver {
    machine: Machine,
    node: Node,
    status: watch::Sender<Status>,
    /// By the clock that never jumps, and since 1970.
    start: (Instant, Duration),
    orders: HashMap<MemberId, Orders>,
    clients: HashMap<RequestId, Client>,
    links: Option<Links>,
}

struct Client {
    events: mpsc::UnboundedSender<Result<Event, RequestError>>,
    /// Until its first token.
    waiting_since: Option<Instant>,
}

/// To a plan's first seat, and from its last.
struct Links {
    outlet: Outlet,
    carry: Pin<Box<dyn Future<Output = LinkError> + Send>>,
    inbox: Inbox,
}

async fn listen(links: &mut Option<Links>) -> Input {
    let Some(Links { carry, inbox, .. }) = links else { return std::future::pending().await };
    tokio::select! {
        error = carry => Input::Unlinked { first: true, cause: error.to_string() },
        frame = inbox.receive() => match frame {
            Ok(frame) => Input::Returned(frame.cargo),
            Err(error) => Input::Unlinked { first: false, cause: error.to_string() },
        },
    }
}

impl Driver {
    fn now(&self) -> Duration {
        self.start.1 + self.start.0.elapsed()
    }

    async fn run(
        mut self,
        mut commands: mpsc::Receiver<Command>,
        mut news: mpsc::UnboundedReceiver<News>,
    ) -> Result<!, StartError> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let input = tokio::select! {
                input = listen(&mut self.links) => Some(input),
                Some(news) = news.recv() => Some(self.note(news)),
                Some(command) = commands.recv() => {
                    self.submit(command);
                    None
                }
                _ = ticks.tick() => Some(Input::Tick),
            };
            let now = self.now();
            let gone = self.clients.extract_if(|_, client| client.events.is_closed());
            for input in gone.map(|(id, _)| Input::Cancelled(id)).chain(input) {
                self.machine.take(input, now);
            }
            self.act()?;
        }
    }

    fn note(&mut self, news: News) -> Input {
        match news {
            News::Joined(id, member, orders) => {
                tracing::info!(worker = member.name, device = member.device.description, "joined");
                self.orders.insert(id, orders);
                Input::Joined(id, member)
            }
            News::Reported(id, report) => Input::Reported(id, report),
            News::Left(id) => {
                self.orders.remove(&id);
                Input::Left(id)
            }
        }
    }

    fn submit(&mut self, Command { request, reply }: Command) {
        let generation = self.machine.submit(request).map(|id| {
            let (events, generation) = mpsc::unbounded_channel();
            self.clients.insert(id, Client { events, waiting_since: Some(Instant::now()) });
            generation
        });
        reply.send(generation).ok();
    }

    /// Steps go out first, and clients hear last, so that the status is never behind what they know.
    fn act(&mut self) -> Result<(), StartError> {
        let mut events = Vec::new();
        for action in self.machine.actions(self.now()) {
            match action {
                // A worker that has gone is reported as having left.
                Action::Order(member, assignment) => {
                    self.orders.get(&member).map(|orders| orders.send(Order { assignment }));
                }
                Action::Connect { plan, first, seats } => {
                    let inbox = self.node.inbox(Mailbox { plan, stage: seats as u32 });
                    let (outlet, carry) = self.node.link(first, Mailbox { plan, stage: 0 });
                    self.links = Some(Links { outlet, carry: Box::pin(carry), inbox });
                }
                Action::Disconnect => self.links = None,
                Action::Send(frame) => self.links.as_ref().expect("a plan has links").outlet.send(frame),
                Action::Tell(id, event) => events.push((id, event)),
                Action::Report(incident) => meters::report(incident),
                Action::Stop(error) => return Err(error),
            }
        }
        self.publish();
        events.into_iter().for_each(|(id, event)| self.tell(id, event));
        Ok(())
    }

    fn publish(&self) {
        let status = self.machine.status();
        meters::record(status, self.machine.members().0.len());
        self.status.send_if_modified(|shown| {
            // These change with every step, and a watcher that woke as often would take a core from a CPU worker.
            (shown.load, shown.totals) = (status.load, status.totals);
            let changed = shown != status;
            if changed {
                *shown = status.clone();
            }
            changed
        });
    }

    fn tell(&mut self, id: RequestId, event: Result<Event, RequestError>) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if let Some(since) = client.waiting_since.take().filter(|_| event.is_ok()) {
            metrics::histogram!("tandem_time_to_first_token_seconds").record(since.elapsed());
        }
        let last = !matches!(event, Ok(Event { finish: None, .. }));
        client.events.send(event).ok();
        if last {
            self.clients.remove(&id);
        }
    }
}
