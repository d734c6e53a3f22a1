//! The coordinator's life: wait for workers, plan, load, serve, and start over if the plan breaks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tandem_model::Model;
use tandem_proto::cluster::Order;
use tandem_proto::cluster::report::Kind;
use tandem_step::{KvType, Sampling, Verify};
use tandem_transport::{Inbox, Mailbox, Node};
use tokio::sync::{mpsc, watch};

use crate::assignment::{Assigner, Placement};
use crate::members::{Member, MemberId, Members, News, Orders};
use crate::scheduler::Scheduler;
use crate::serving::{Serving, record};
use crate::{Command, Coordinator, Door, Load, PlanError, Request, RequestError, Split, State, Status};

/// After a failure, so that the news of a dead worker arrives before another is blamed or a plan counts on it.
const SETTLE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The model's name, for the status.
    pub name: String,
    pub split: Split,
    pub kv: KvType,
    pub verify: Verify,
    /// Guess tokens ahead, where that pays.
    pub speculate: bool,
    /// The most that fits, if absent.
    pub context: Option<usize>,
    /// Without `context`, take no more than this.
    pub most_context: Option<usize>,
    /// KV pages beyond those of one context, so that several long requests can run at once.
    pub extra_pages: usize,
    /// Workers in this process.
    pub local_workers: usize,
    /// Remote workers to wait for. If absent, as many as it takes for the model to fit.
    pub remote_workers: Option<usize>,
}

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
) -> (Coordinator, Door, impl Future<Output = Result<Infallible, StartError>>) {
    let (command_sender, commands) = mpsc::channel(64);
    let (news_sender, news) = mpsc::unbounded_channel();
    let status = watch::Sender::new(Status { model: settings.name.clone(), ..Status::default() });
    let handle = Coordinator::new(command_sender, status.subscribe());
    let door = Door::new(model.clone(), news_sender);
    let driver = Driver {
        assigner: Assigner::new(model.clone(), &settings),
        orders: HashMap::new(),
        model,
        settings,
        node,
        commands,
        news,
        status,
        members: Members::default(),
        served: false,
        pause: SETTLE,
    };
    (handle, door, driver.run())
}

struct Driver {
    model: Arc<Model>,
    assigner: Assigner,
    orders: HashMap<MemberId, Orders>,
    settings: Settings,
    node: Node,
    commands: mpsc::Receiver<Command>,
    news: mpsc::UnboundedReceiver<News>,
    status: watch::Sender<Status>,
    members: Members,
    /// Whether any plan has been ready.
    served: bool,
    /// Between a failure and the next plan. It grows while plans keep failing to load.
    pause: Duration,
}

/// A plan that has been handed out.
struct Deployment {
    id: u64,
    plan: Placement,
    /// The member of each stage.
    members: Vec<MemberId>,
}

/// Who reported what, or who left.
type Noted = (MemberId, Result<Kind, Member>);

enum Failure {
    Left(String),
    Other(String),
}

impl Failure {
    fn left(member: &Member) -> Self {
        Self::Left(format!("worker {} has left the cluster", member.name))
    }

    fn cause(&self) -> &str {
        let (Self::Left(cause) | Self::Other(cause)) = self;
        cause
    }
}

impl Driver {
    async fn run(mut self) -> Result<Infallible, StartError> {
        loop {
            let id = fastrand::u64(..);
            let plan = self.gather(id).await?;
            let deployment =
                Deployment { id, members: plan.seats.iter().map(|seat| seat.member).collect(), plan };
            let failure = self.deploy(&deployment).await;
            self.orders.values().for_each(|orders| drop(orders.send(Order { assignment: None })));
            let cause = match failure {
                Failure::Other(cause) if !self.served => return Err(StartError::Load(cause)),
                Failure::Left(cause) | Failure::Other(cause) => cause,
            };
            tracing::error!("{cause}; planning again");
            self.wait(cause);
            let pause = self.pause;
            self.pause = (2 * pause).min(60 * SETTLE);
            tokio::time::timeout(pause, async {
                loop {
                    self.idle().await;
                }
            })
            .await
            .ok();
        }
    }

    fn wait(&mut self, detail: String) {
        metrics::gauge!("tandem_ready").set(0);
        record(Load::default());
        self.status.send_modify(|status| {
            (status.state, status.detail, status.stages, status.load) =
                (State::Waiting, detail, Vec::new(), Load::default());
        });
        self.list_spares(&[]);
    }

    fn list_spares(&self, used: &[MemberId]) {
        metrics::gauge!("tandem_workers").set(self.members.0.len() as f64);
        let spares = self.members.0.iter().filter(|(id, _)| !used.contains(id));
        self.status
            .send_modify(|status| status.spare = spares.map(|(_, member)| member.name.clone()).collect());
    }

    async fn gather(&mut self, id: u64) -> Result<Placement, PlanError> {
        loop {
            let Settings { local_workers, remote_workers, .. } = self.settings;
            // Once it has served, the cluster goes on with whoever is left.
            let awaited = remote_workers.filter(|_| !self.served);
            let (joined, wanted) = (self.members.remote(), awaited.unwrap_or(0));
            let detail = if joined < wanted {
                format!("{joined} of {wanted} workers have joined")
            } else if self.members.0.len() < joined + local_workers {
                String::new()
            } else if self.members.0.is_empty() {
                "no worker has joined".into()
            } else {
                match self.assigner.place(&self.members, id) {
                    Err(error @ PlanError::DoesNotFit { .. }) if awaited.is_none() => {
                        format!("more workers are needed, as {error}")
                    }
                    Err(error) if self.served => error.to_string(),
                    result => return result,
                }
            };
            self.wait(detail);
            self.idle().await;
        }
    }

    /// Turns requests away until there is news of a member.
    async fn idle(&mut self) -> Option<Noted> {
        loop {
            tokio::select! {
                Some(command) = self.commands.recv() => self.turn_away(command),
                Some(news) = self.news.recv() => return self.note(news),
                else => std::future::pending().await,
            }
        }
    }

    fn turn_away(&self, command: Command) {
        command.reply.send(Err(RequestError::Unavailable(self.status.borrow().detail.clone()))).ok();
    }

    /// Keeps the list of members.
    fn note(&mut self, news: News) -> Option<Noted> {
        match news {
            News::Joined(id, member, orders) => {
                self.orders.insert(id, orders);
                let member = self.members.add(id, member);
                tracing::info!(worker = member.name, device = member.device.description, "joined");
                None
            }
            News::Reported(id, kind) => Some((id, Ok(kind))),
            News::Left(id) => {
                self.orders.remove(&id);
                self.members.0.remove(&id).map(|member| (id, Err(member)))
            }
        }
    }

    async fn deploy(&mut self, deployment: &Deployment) -> Failure {
        let members: Vec<&Member> = deployment.members.iter().map(|id| &self.members.0[id]).collect();
        let Deployment { id, plan, .. } = deployment;
        let mut inbox = self.node.inbox(Mailbox { plan: *id, stage: members.len() as u32 });
        let (outlet, carry) = self.node.link(members[0].address, Mailbox { plan: *id, stage: 0 });
        self.assign(deployment);
        let scheduler = Scheduler::new(plan.limits, plan.context, self.model.spec().vocab, plan.stages);
        let culprits =
            members.iter().map(|member| format!("worker {} ({})", member.name, member.device.id)).collect();
        let mut serving = Serving::new(scheduler, outlet, culprits);
        let first = members[0].name.clone();
        let failure = tokio::select! {
            Err(failure) = self.serve(deployment, &mut serving, &mut inbox) => failure,
            error = carry => Failure::Other(format!("on the way to worker {first}, {error}")),
        };
        self.wait(failure.cause().into());
        let failure = self.root_cause(deployment, failure).await;
        serving.fail_all(failure.cause());
        failure
    }

    /// A worker that goes breaks its neighbours' links, and they may be the first to report.
    async fn root_cause(&mut self, deployment: &Deployment, failure: Failure) -> Failure {
        let departure = async {
            loop {
                if let Some((id, Err(member))) = self.idle().await
                    && deployment.members.contains(&id)
                {
                    return Failure::left(&member);
                }
            }
        };
        match failure {
            Failure::Left(_) => failure,
            Failure::Other(_) => tokio::time::timeout(SETTLE, departure).await.unwrap_or(failure),
        }
    }

    fn assign(&self, Deployment { plan, members: ids, .. }: &Deployment) {
        tracing::debug!(cost = plan.cost, "planned");
        for seat in &plan.seats {
            self.orders[&seat.member].send(Order { assignment: Some(seat.assignment.clone()) }).ok();
        }
        let stages = plan.seats.iter().map(|seat| seat.status.clone()).collect();
        self.status.send_modify(|status| {
            (status.state, status.detail) = (State::Loading, "the model is loading".into());
            (status.context, status.stages) = (plan.context, stages);
        });
        self.list_spares(ids);
    }

    /// Waits for every stage, sends one token round to prove the links, and then takes requests.
    async fn serve(
        &mut self,
        deployment: &Deployment,
        serving: &mut Serving,
        inbox: &mut Inbox,
    ) -> Result<Infallible, Failure> {
        let (mut loading, mut probe, mut ready) = (deployment.members.len(), None, false);
        loop {
            tokio::select! {
                Some(news) = self.news.recv() => loading -= usize::from(self.follow(deployment, news)?),
                frame = inbox.receive() => {
                    let frame = frame.map_err(|error| Failure::Other(format!("on the way back from the last stage, {error}")))?;
                    serving.receive(frame).map_err(Failure::Other)?;
                }
                Some(command) = self.commands.recv() => match ready {
                    true => drop(command.reply.send(serving.submit(command.request))),
                    false => self.turn_away(command),
                },
            }
            let failed = |error: RequestError| Failure::Other(error.to_string());
            if loading == 0 && probe.is_none() {
                let request = Request::new(vec![0], Some(1), Sampling::GREEDY);
                probe = Some(serving.submit(request).map_err(failed)?);
            }
            if let Some(Ok(event)) = probe.as_mut().filter(|_| !ready).map(|probe| probe.try_recv()) {
                event.map_err(failed)?;
                (ready, self.served, self.pause) = (true, true, SETTLE);
                metrics::gauge!("tandem_ready").set(1);
                self.status
                    .send_modify(|status| (status.state, status.detail) = (State::Ready, String::new()));
            }
            let load = serving.pump();
            self.status.send_if_modified(|status| std::mem::replace(&mut status.load, load) != load);
        }
    }

    /// Takes news while a plan stands. Returns whether one more stage is ready.
    fn follow(&mut self, deployment: &Deployment, news: News) -> Result<bool, Failure> {
        let noted = self.note(news);
        self.list_spares(&deployment.members);
        let Some((id, report)) = noted else { return Ok(false) };
        let Some(stage) = deployment.members.iter().position(|&member| member == id) else {
            return Ok(false);
        };
        match report.map_err(|member| Failure::left(&member))? {
            Kind::Progress(progress) if progress.plan == deployment.id => {
                self.status.send_modify(|status| status.stages[stage].loaded_bytes = progress.loaded_bytes);
            }
            Kind::Kernels(kernels) if kernels.plan == deployment.id => {
                self.status.send_modify(|status| status.stages[stage].kernels = kernels.names);
            }
            Kind::Ready(ready) if ready.plan == deployment.id => {
                return Ok(true);
            }
            Kind::Failure(failure) if failure.plan == deployment.id => {
                let member = &self.members.0[&id];
                return Err(Failure::Other(format!(
                    "worker {} ({}) failed: {}",
                    member.name, member.device.id, failure.cause
                )));
            }
            _ => (),
        }
        Ok(false)
    }
}
