//! What passes from stage to stage, and its form on the wire.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tandem_step::{Fault, Sampled, Step};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{LinkError, causes};

/// Room for a step that names a million tokens or pages.
const MAX_HEAD_BYTES: usize = 8 << 20;
/// Room for 4,096 rows of a model that is 32,768 wide.
const MAX_ROW_VALUES: usize = 1 << 27;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// Steps are numbered from zero within a plan.
    pub number: u64,
    pub cargo: Cargo,
    /// The activations that the next stage starts from.
    #[serde(skip)]
    pub rows: Vec<f32>,
    /// Their checksum, as the device that made them took it.
    pub rows_sum: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cargo {
    /// Stages remain.
    Step(Step),
    /// The last stage is done, and every verdict was clean.
    Sampled(Vec<Sampled>),
    /// Later stages pass this on without running the step. `seat` counts the ranks of all stages, in order.
    Faulted { seat: u32, faults: Vec<Fault> },
}

fn broken(error: std::io::Error) -> LinkError {
    LinkError::Broken(causes(&error))
}

/// Sends both lengths, a hash of all that follows, `head` in postcard encoding, and the rows as they are in
/// memory, which is little-endian on every supported machine.
pub(crate) async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    head: &impl Serialize,
    rows: &[f32],
) -> Result<(), LinkError> {
    let head = postcard::to_stdvec(head).map_err(|error| LinkError::BadFrame(error.to_string()))?;
    let bytes: &[u8] = bytemuck::cast_slice(rows);
    let hash = xxh3_64_with_seed(bytes, xxh3_64(&head));
    let start = [
        &(head.len() as u32).to_le_bytes(),
        &(rows.len() as u32).to_le_bytes(),
        &hash.to_le_bytes()[..],
        &head,
    ];
    stream.write_all(&start.concat()).await.map_err(broken)?;
    stream.write_all(bytes).await.map_err(broken)
}

pub(crate) async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<(T, Vec<f32>), LinkError> {
    let head_bytes = stream.read_u32_le().await.map_err(broken)? as usize;
    let row_values = stream.read_u32_le().await.map_err(broken)? as usize;
    let hash = stream.read_u64_le().await.map_err(broken)?;
    if head_bytes > MAX_HEAD_BYTES || row_values > MAX_ROW_VALUES {
        return Err(LinkError::BadFrame(format!(
            "{head_bytes} bytes of step and {row_values} activations are too many"
        )));
    }
    let (mut head, mut rows) = (vec![0; head_bytes], vec![0f32; row_values]);
    stream.read_exact(&mut head).await.map_err(broken)?;
    stream.read_exact(bytemuck::cast_slice_mut(&mut rows)).await.map_err(broken)?;
    if xxh3_64_with_seed(bytemuck::cast_slice(&rows), xxh3_64(&head)) != hash {
        return Err(LinkError::BadFrame("it does not match its checksum".into()));
    }
    Ok((postcard::from_bytes(&head).map_err(|error| LinkError::BadFrame(error.to_string()))?, rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_flipped_bit_and_every_cut_is_refused() {
        let frame = Frame {
            number: 5,
            cargo: Cargo::Sampled(vec![Sampled { token: 9, logprobs: None }]),
            rows: vec![1.5, -2.0],
            rows_sum: 7,
        };
        let mut wire = Vec::new();
        write(&mut wire, &frame, &frame.rows).await.unwrap();
        let (head, rows) = read::<Frame>(&mut &wire[..]).await.unwrap();
        assert_eq!(Frame { rows, ..head }, frame);
        for bit in 0..wire.len() * 8 {
            let mut damaged = wire.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read::<Frame>(&mut &damaged[..]).await.is_err(), "bit {bit}");
            assert!(read::<Frame>(&mut &wire[..bit / 8]).await.is_err(), "cut at {}", bit / 8);
        }
    }
}
