//! A worker's membership: it says hello, then follows orders until the coordinator goes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tandem_kernels::{Audited, Backend, Device, History, Op, PageTables, Probe};
use tandem_model::{DrafterSpec, Model, Piece, Shard, Tensor};
use tandem_proto::cluster::failure::Site;
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{self, Assignment, Failure, Hello, Order, PROTOCOL, Progress, Ready, Report};
use tandem_step::{KvType, Limits, Verify};
use tandem_transport::{Closer, LinkError, Mailbox, Node};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};

use crate::ranks::{self, Ranks, Sums};
use crate::stage::Stage;
use crate::{Drafter, Error, Result, build_program};

/// Where a worker gets its weights.
pub trait Weights: Send + Sync {
    /// Starts one load, which will ask for each of `pieces`, in about that order.
    fn open(&self, pieces: Vec<Piece>) -> Fetch;
}

/// It may block.
pub type Fetch = Box<dyn FnMut(&Piece) -> Result<Tensor> + Send>;

impl Weights for Arc<Model> {
    fn open(&self, _: Vec<Piece>) -> Fetch {
        let model = self.clone();
        Box::new(move |piece| Ok(model.piece(piece)?))
    }
}

/// What an assignment holds. The last says whether to run the model's prediction head.
type Work = (Shard, Limits, KvType, Verify, bool);

#[derive(Clone)]
pub struct Worker {
    name: String,
    open: Arc<dyn Fn() -> tandem_kernels::Result<Box<dyn Backend>> + Send + Sync>,
    history: History,
    description: cluster::Device,
}

/// What a worker needs from the process around it.
#[derive(Clone)]
pub(crate) struct Session {
    worker: Worker,
    node: Node,
    reports: mpsc::UnboundedSender<Report>,
}

impl Worker {
    /// Measures the device. `memory` is the most that a plan may use of it.
    pub fn new(name: String, device: Device, memory: Option<u64>) -> Result<Self> {
        let probe = device.probe()?;
        if !probe.bandwidth.is_normal() {
            // Opening it gives the cause, unless only the measurement's own buffer was refused.
            device.open()?;
            return Err(Error::Other("there is too little free memory to measure its speed".into()));
        }
        Self::described(name, device, probe, memory)
    }

    /// Takes `probe`'s word for the device.
    pub fn described(name: String, device: Device, probe: Probe, memory: Option<u64>) -> Result<Self> {
        if let Some(memory) = memory.filter(|&memory| memory > probe.free_memory) {
            let (asked, free) = (memory >> 20, probe.free_memory >> 20);
            return Err(Error::Other(format!(
                "--memory asks for {asked} MiB, but {device} has only {free} MiB free"
            )));
        }
        let description = cluster::Device {
            id: device.to_string(),
            description: probe.description,
            memory_pool: if memory.is_some() { String::new() } else { probe.memory_pool },
            memory: memory.unwrap_or(probe.free_memory.saturating_sub(probe.reserve)),
            bandwidth: probe.bandwidth,
            sizes: postcard::to_vec(&probe.sizes).expect("they are plain data").into(),
            compute: probe.compute,
            hardware: probe.hardware,
            part: probe.part,
            is_card: device.is_card(),
            bus: Some(cluster::Link { latency: probe.bus.0, bandwidth: probe.bus.1 }),
            reserve: if memory.is_some() { 0 } else { probe.reserve },
            prefill_rows: probe.prefill_rows,
        };
        Ok(Self { name, open: Arc::new(move || device.open()), history: History::default(), description })
    }

    /// Puts `wrap` round the device at each load, beneath the audits.
    pub fn wrapping(
        self,
        wrap: impl Fn(Box<dyn Backend>) -> Box<dyn Backend> + Send + Sync + 'static,
    ) -> Self {
        Self { open: Arc::new(move || (self.open)().map(&wrap)), ..self }
    }

    /// What the audits have found of the device's kernels.
    pub fn history(&self) -> History {
        self.history.clone()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The stream of reports starts with the hello.
    pub(crate) fn open(&self, node: Node, link_port: u16) -> (Session, UnboundedReceiverStream<Report>) {
        let (reports, stream) = mpsc::unbounded_channel();
        let session = Session { worker: self.clone(), node, reports };
        let (name, device) = (self.name.clone(), Some(self.description.clone()));
        session.report(Kind::Hello(Hello {
            protocol: PROTOCOL,
            name,
            device,
            link_port: link_port.into(),
            link: None,
        }));
        (session, stream.into())
    }

    /// Serves a coordinator in this process, which `admit` hands the reports to.
    pub async fn serve_locally<S: Stream<Item = Order> + Unpin>(
        self,
        node: Node,
        model: Arc<Model>,
        admit: impl FnOnce(UnboundedReceiverStream<Report>) -> S,
    ) {
        let (session, reports) = self.open(node, 0);
        session.follow(admit(reports), Arc::new(model), None).await;
    }
}

impl Session {
    fn report(&self, kind: Kind) {
        // If the coordinator has gone, the orders end too.
        self.reports.send(Report { kind: Some(kind) }).ok();
    }

    fn fail(&self, plan: u64, site: Site, cause: String) {
        tracing::debug!(worker = self.worker.name, "the stage stopped: {cause}");
        self.report(Kind::Failure(Failure { plan, cause, site: site.into() }));
    }

    /// Returns when the orders end and the device is free. `home` is where the coordinator's process takes
    /// steps, unless it is this one.
    pub(crate) async fn follow(
        self,
        mut orders: impl Stream<Item = Order> + Unpin,
        weights: Arc<dyn Weights>,
        home: Option<SocketAddr>,
    ) {
        let mut order = orders.next().await;
        while let Some(Order { assignment }) = order {
            order = match assignment {
                Some(assignment) => self.hold(assignment, &mut orders, &weights, home).await,
                None => orders.next().await,
            };
        }
    }

    /// Runs a stage on a thread of its own until the next order, which it returns once that thread has ended.
    async fn hold(
        &self,
        assignment: Assignment,
        orders: &mut (impl Stream<Item = Order> + Unpin),
        weights: &Arc<dyn Weights>,
        home: Option<SocketAddr>,
    ) -> Option<Order> {
        let Assignment { plan, stage: seat, .. } = assignment;
        let address = |text: &String| text.parse().ok().or(home);
        let addresses: Vec<_> = assignment.rank_addresses.iter().map(address).collect();
        let work = postcard::from_bytes::<Work>(&assignment.work);
        let Some(work) = work.ok().filter(|(shard, ..)| shard.is_sound() && shard.ranks == addresses.len())
        else {
            self.fail(plan, Site::Device, "the assignment is malformed".into());
            return orders.next().await;
        };
        let Shard { rank, ranks, .. } = work.0;
        let mailbox = Mailbox { plan, stage: seat + rank as u32 };
        let mut inbox = self.node.inbox(mailbox);
        // Only the first rank sends frames.
        let next = address(&assignment.next_address).filter(|_| rank == 0);
        let (outlet, carry) = self.node.link(next, Mailbox { plan, stage: seat + ranks as u32 });
        let (sums, ranks, closers) = ranks::join(&self.node, plan, seat, rank, &addresses);
        let release = Release { node: self.node.clone(), mailbox, closers, released: Arc::default() };
        let (session, weights, released) = (self.clone(), weights.clone(), release.released.clone());
        let mut thread = tokio::task::spawn_blocking(move || -> Result<!> {
            let stage = session.load(&assignment, work, (sums, ranks), &*weights, &released)?;
            if rank == 0 { stage.lead(&mut inbox, &outlet) } else { stage.follow() }
        });
        let cause = tokio::select! {
            biased;
            order = orders.next() => Err(order),
            error = carry => Ok((Site::NextLink, error.to_string())),
            ended = &mut thread => Ok(match ended {
                Ok(Err(Error::Link(error))) => (Site::Link, error.to_string()),
                Ok(Err(error)) => (Site::Device, error.to_string()),
                Err(panic) => (Site::Device, panic.to_string()),
            }),
        };
        drop(release);
        if let Ok((site, cause)) = &cause {
            self.fail(plan, *site, cause.clone());
        }
        if !thread.is_finished() {
            thread.await.ok();
        }
        match cause {
            Ok(_) => orders.next().await,
            Err(order) => order,
        }
    }

    fn load(
        &self,
        &Assignment { plan, stage: seat, .. }: &Assignment,
        (shard, limits, kv, verify, drafts): Work,
        (peers, mut ranks): (Sums, Ranks),
        weights: &dyn Weights,
        released: &AtomicBool,
    ) -> Result<Stage> {
        let (spec, layers) = (&shard.spec, &shard.layers);
        let mut loaded_bytes = 0;
        // It shows that the last stage has let go of the device, however long the first tensor takes.
        self.report(Kind::Progress(Progress { plan, loaded_bytes }));
        let mut fetch = |source: &mut Fetch, piece: &Piece| {
            if released.load(Ordering::Relaxed) {
                return Err(LinkError::Closed.into());
            }
            let tensor = source(piece)?;
            loaded_bytes += tensor.bytes().len() as u64;
            self.report(Kind::Progress(Progress { plan, loaded_bytes }));
            Ok(tensor)
        };
        let session = self.clone();
        let report = move |names| session.report(Kind::Kernels(cluster::Kernels { plan, names }));
        let mut backend =
            Box::new(Audited::new((self.worker.open)()?, verify, self.worker.history(), report));
        let mut source = weights.open(shard.pieces());
        let mut program = build_program(&mut *backend, &shard, kv, &mut |piece| fetch(&mut source, piece))?;
        drop(source);
        let mut drafter = None;
        if let Some(head) = DrafterSpec::of(spec).filter(|_| drafts) {
            let mut source = weights.open(head.pieces());
            drafter =
                Some(Drafter::load((self.worker.open)()?, &head, &mut |piece| fetch(&mut source, piece))?);
            Drafter::attach(&mut program);
        }
        let sum = |op: &Op| if let Op::Sum { name, .. } = op { Some(name.clone()) } else { None };
        let sums = program.ops.iter().filter_map(sum).collect();
        // Loading takes as long as it takes, but a backend's own waits are bounded.
        ranks.gather(())?;
        if !ranks.is_alone() {
            backend.join(Box::new(peers))?;
        }
        backend.prepare(program, limits)?;
        let queue_depth = ranks.gather(backend.queue_depth())?.into_iter().fold(usize::MAX, usize::min);
        tracing::info!(worker = self.worker.name, "layers {} to {} are loaded", layers.start, layers.end - 1);
        let allocated_bytes = backend.allocated() + drafter.as_ref().map_or(0, Drafter::allocated);
        self.report(Kind::Ready(Ready { plan, allocated_bytes }));
        Ok(Stage {
            seat,
            first: layers.start == 0,
            last: layers.end == spec.layers.len(),
            checked: verify != Verify::Off,
            sums,
            ranks,
            queue_depth,
            backend,
            drafter,
            tables: PageTables::new(limits, spec.vocab),
        })
    }
}

/// Stops a stage's thread when dropped, whether it is loading or running.
struct Release {
    node: Node,
    mailbox: Mailbox,
    closers: [Closer; 2],
    released: Arc<AtomicBool>,
}

impl Drop for Release {
    fn drop(&mut self) {
        self.released.store(true, Ordering::Relaxed);
        self.node.close_inbox(self.mailbox);
        self.closers.iter().for_each(Closer::close);
    }
}
