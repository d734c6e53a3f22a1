//! Hands out the model's weights, piece by piece.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tandem_model::{Model, Piece, Tensor};
use tandem_proto::cluster::{TensorChunk, TensorHeader, TensorName};
use tokio::sync::Semaphore;
use tokio_stream::Stream;
use tonic::Status;

const SENT: &str = "tandem_weights_sent_bytes_total";
const CHUNK_BYTES: usize = 1 << 16;
/// A piece that has to be converted takes memory while it is made.
const MADE_AT_ONCE: usize = 4;
/// Several plans' worth of the largest models.
const MAX_HEADERS: usize = 1 << 16;

pub(super) struct Store {
    model: Arc<Model>,
    /// A piece is hashed when a worker first asks for it, and not again at each plan.
    headers: Mutex<HashMap<Piece, TensorHeader>>,
    making: Semaphore,
}

fn piece(name: &TensorName) -> Result<Piece, Status> {
    postcard::from_bytes(&name.piece).map_err(|error| Status::invalid_argument(error.to_string()))
}

impl Store {
    pub fn new(model: Arc<Model>) -> Self {
        metrics::counter!(SENT).increment(0);
        Self { model, headers: Mutex::default(), making: Semaphore::new(MADE_AT_ONCE) }
    }

    async fn make<T: Send + 'static>(&self, piece: Piece, then: fn(Tensor) -> T) -> Result<T, Status> {
        let (_turn, model) = (self.making.acquire().await, self.model.clone());
        let made = tokio::task::spawn_blocking(move || model.piece(&piece).map(then)).await;
        let made = made.map_err(|error| Status::internal(error.to_string()))?;
        made.map_err(|error| Status::not_found(error.to_string()))
    }

    pub async fn describe(&self, name: &TensorName) -> Result<TensorHeader, Status> {
        let piece = piece(name)?;
        if let Some(header) = self.headers.lock().unwrap().get(&piece) {
            return Ok(header.clone());
        }
        let header = self.make(piece.clone(), header).await?;
        let mut headers = self.headers.lock().unwrap();
        if headers.len() == MAX_HEADERS {
            headers.clear();
        }
        headers.insert(piece, header.clone());
        Ok(header)
    }

    pub async fn fetch(&self, name: &TensorName) -> Result<impl Stream<Item = TensorChunk> + use<>, Status> {
        let bytes = self.make(piece(name)?, |tensor| tensor.bytes().clone()).await?;
        let offset = usize::try_from(name.offset).ok().filter(|&offset| offset <= bytes.len());
        let offset = offset.ok_or_else(|| Status::out_of_range("the offset is past the tensor's end"))?;
        Ok(tokio_stream::iter((offset..bytes.len()).step_by(CHUNK_BYTES).map(move |start| {
            let data = bytes.slice(start..bytes.len().min(start + CHUNK_BYTES));
            metrics::counter!(SENT).increment(data.len() as u64);
            TensorChunk { data }
        })))
    }
}

fn header(tensor: Tensor) -> TensorHeader {
    TensorHeader {
        format: postcard::to_vec(&tensor.format()).expect("a format is one number").into(),
        rows: tensor.rows() as u64,
        columns: tensor.columns() as u64,
        hash: blake3::Hasher::new().update_rayon(tensor.bytes()).finalize().as_bytes().to_vec().into(),
    }
}
