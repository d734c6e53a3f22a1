//! A remote worker's weights. Several threads bring pieces into the cache ahead of the loader, which checks each as it
//! takes it. What the cache cannot hold goes straight to memory, one piece at a time.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use tandem_model::{Format, Piece, Tensor};
use tandem_proto::cluster::TensorName;
use tandem_proto::cluster::cluster_client::ClusterClient;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot, watch};
use tonic::transport::Channel;

use super::cache::{Cache, Key};
use crate::{Error, Fetch, Weights};

/// Enough to fill a gigabit link with small pieces, each of which costs two round trips.
const LANES: usize = 16;
/// The coordinator holds a converted piece in memory while it is sent, so large ones go two at a time.
const MIB_IN_FLIGHT: u32 = 128;
const REPORT_EVERY: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone)]
pub(super) struct Supply {
    worker: String,
    client: ClusterClient<Channel>,
    cache: Option<Cache>,
    runtime: Handle,
    interruptions: watch::Sender<()>,
}

#[derive(Clone, Copy)]
struct Header {
    format: Format,
    rows: usize,
    columns: usize,
    key: Key,
}

/// What the threads of one load share.
struct Load {
    supply: Supply,
    interrupted: watch::Receiver<()>,
    began: SystemTime,
    in_flight: Semaphore,
    /// The bytes that have come, and when the last did.
    fetched: Mutex<(usize, Instant)>,
    warned: AtomicBool,
}

/// The loader's end. Once it is dropped, the threads begin no more pieces.
struct Intake {
    load: Arc<Load>,
    ahead: HashMap<Piece, oneshot::Receiver<Result<Header>>>,
    pieces: usize,
    bytes: u64,
    began: Instant,
    reported: Instant,
}

impl Supply {
    pub fn new(worker: &str, client: ClusterClient<Channel>, cache: Option<Cache>) -> Self {
        let (worker, runtime, interruptions) = (worker.into(), Handle::current(), watch::Sender::new(()));
        Self { worker, client, cache, runtime, interruptions }
    }

    /// Fails the load that is under way, however large the piece that it is waiting for.
    pub fn interrupt(&self) {
        self.interruptions.send_replace(());
    }
}

impl Weights for Supply {
    fn open(&self, pieces: Vec<Piece>) -> Fetch {
        let load = Arc::new(Load {
            supply: self.clone(),
            interrupted: self.interruptions.subscribe(),
            began: SystemTime::now(),
            in_flight: Semaphore::new(MIB_IN_FLIGHT as usize),
            fetched: Mutex::new((0, Instant::now())),
            warned: AtomicBool::new(false),
        });
        let (queue, ahead): (Vec<_>, HashMap<_, _>) = (pieces.into_iter())
            .map(|piece| {
                let (sender, receiver) = oneshot::channel();
                ((piece.clone(), sender), (piece, receiver))
            })
            .unzip();
        let queue = Arc::new(Mutex::new(queue.into_iter()));
        for _ in 0..LANES {
            let (load, queue) = (load.clone(), queue.clone());
            self.runtime.spawn_blocking(move || {
                let queue = std::iter::from_fn(|| queue.lock().unwrap().next());
                for (piece, done) in queue.filter(|(_, done)| !done.is_closed()) {
                    done.send(load.bring(&piece)).ok();
                }
            });
        }
        let (pieces, now) = (ahead.len(), Instant::now());
        let mut intake = Intake { load, ahead, pieces, bytes: 0, began: now, reported: now };
        Box::new(move |piece| {
            intake
                .take(piece)
                .map_err(|cause| Error::Fetch { name: piece.to_string(), cause: cause.to_string() })
        })
    }
}

impl Load {
    fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut interrupted = self.interrupted.clone();
        self.supply.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = interrupted.changed() => Err("the load was called off".into()),
                done = work => Ok(done),
            }
        })
    }

    fn call<T>(&self, call: impl Future<Output = tonic::Result<T>>) -> Result<T> {
        Ok(self.wait(call)?.map_err(|status| status.message().to_string())?)
    }

    fn describe(&self, piece: &Piece) -> Result<Header> {
        let name = TensorName { piece: postcard::to_vec(piece)?.into(), offset: 0 };
        let header = self.call(self.supply.client.clone().describe(name))?.into_inner();
        let format: Format = postcard::from_bytes(&header.format)?;
        let (rows, columns) = (header.rows.try_into()?, header.columns.try_into()?);
        let key =
            Key { hash: blake3::Hash::from_slice(&header.hash)?, size: format.size(rows, columns)? as u64 };
        Ok(Header { format, rows, columns, key })
    }

    /// Gives `sink` the piece's bytes from `offset` on. The inner error is the sink's.
    fn download(
        &self,
        piece: &Piece,
        key: Key,
        offset: u64,
        mut sink: impl Write,
    ) -> Result<std::io::Result<()>> {
        let share = (key.size >> 20).min((MIB_IN_FLIGHT / 2).into());
        let _share = self.wait(self.in_flight.acquire_many(share as u32))?;
        let name = TensorName { piece: postcard::to_vec(piece)?.into(), offset };
        let mut chunks = self.call(self.supply.client.clone().fetch(name))?.into_inner();
        let mut lacking = key.size - offset;
        while let Some(chunk) = self.call(chunks.message())? {
            lacking =
                lacking.checked_sub(chunk.data.len() as u64).ok_or("it is longer than was announced")?;
            self.count(chunk.data.len());
            if let Err(error) = sink.write_all(&chunk.data) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    fn count(&self, bytes: usize) {
        let mut fetched = self.fetched.lock().unwrap();
        *fetched = (fetched.0 + bytes, Instant::now());
    }

    /// Completes the piece's entry, if the cache can have it.
    fn store(&self, piece: &Piece, key: Key) -> Result<()> {
        let Supply { worker, cache: Some(cache), .. } = &self.supply else { return Ok(()) };
        let stored = match cache.resume(key, self.began) {
            Ok(Some((file, length))) => {
                self.download(piece, key, length, file)?.inspect_err(|_| cache.remove(key))
            }
            other => other.map(drop),
        };
        if let Err(error) = stored
            && !self.warned.swap(true, Relaxed)
        {
            let folder = cache.folder().display();
            tracing::warn!(
                worker,
                "not all weights can be kept in {folder}, so each start fetches some: {error}"
            );
        }
        Ok(())
    }

    fn bring(&self, piece: &Piece) -> Result<Header> {
        let header = self.describe(piece)?;
        self.store(piece, header.key).map(|()| header)
    }

    fn tensor(&self, piece: &Piece, Header { format, rows, columns, key }: Header) -> Result<Tensor> {
        let cached = || self.supply.cache.as_ref()?.read(key);
        let bytes = match cached() {
            None => self.store(piece, key).map(|()| cached())?,
            bytes => bytes,
        };
        if let Some(bytes) = bytes {
            return Ok(Tensor::new(format, rows, columns, bytes)?);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(key.size as usize)?;
        self.download(piece, key, 0, &mut bytes)??;
        if !key.matches(&bytes) {
            return Err(
                "it does not match its hash; if the model's file has changed, restart the coordinator".into(),
            );
        }
        Ok(Tensor::new(format, rows, columns, bytes)?)
    }
}

impl Intake {
    fn take(&mut self, piece: &Piece) -> Result<Tensor> {
        let header = match self.ahead.remove(piece) {
            Some(ahead) => self.load.wait(ahead)???,
            None => self.load.describe(piece)?,
        };
        let tensor = self.load.tensor(piece, header)?;
        self.bytes += header.key.size;
        if self.ahead.is_empty() || self.reported.elapsed() > REPORT_EVERY {
            self.report();
        }
        Ok(tensor)
    }

    fn report(&mut self) {
        self.reported = Instant::now();
        let (fetched, last) = *self.load.fetched.lock().unwrap();
        let [taken, fetched] = [self.bytes as f64, fetched as f64].map(|bytes| bytes / 1048576.0);
        let (done, seconds) = (self.pieces - self.ahead.len(), self.began.elapsed().as_secs_f64());
        tracing::info!(
            worker = self.load.supply.worker,
            "loaded {done} of {} tensors, {taken:.1} MiB, in {seconds:.2} s; fetched {fetched:.1} MiB at {:.1} MiB/s",
            self.pieces,
            fetched / (last - self.began).as_secs_f64().max(1e-3)
        );
    }
}
