//! What passes from stage to stage, and its form on the wire.

use bytemuck::Pod;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tandem_step::{Drafts, Fault, Sampled, Step};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::LinkError;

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
    /// Another will follow soon, and a core can be spared to poll for it.
    pub urgent: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cargo {
    /// Stages remain.
    Step(Step),
    /// The last stage is done, and every verdict was clean.
    Sampled(Vec<Sampled>, Drafts),
    /// Later stages pass this on without running the step. Each fault has its seat, which counts the ranks of all
    /// stages in order.
    Faulted(Vec<(u32, Fault)>),
}

/// Sends both lengths, a hash of all that follows, `head` in postcard encoding, and the four-byte `values` as they
/// are in memory, which is little-endian on every supported machine.
pub(crate) async fn write<V: Pod>(
    stream: &mut (impl AsyncWrite + Unpin),
    head: &impl Serialize,
    values: &[V],
) -> Result<(), LinkError> {
    let head = postcard::to_vec(head).map_err(|error| LinkError::BadFrame(error.to_string()))?;
    check_size(head.len(), values.len())?;
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let hash = xxh3_64_with_seed(bytes, xxh3_64(&head));
    let start = [
        &(head.len() as u32).to_le_bytes(),
        &(values.len() as u32).to_le_bytes(),
        &hash.to_le_bytes()[..],
        &head,
    ];
    stream.write_all(&start.concat()).await.map_err(LinkError::broken)?;
    stream.write_all(bytes).await.map_err(LinkError::broken)
}

pub(crate) async fn read<T: DeserializeOwned, V: Pod>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<(T, Vec<V>), LinkError> {
    let head_bytes = stream.read_u32_le().await.map_err(LinkError::broken)? as usize;
    let count = stream.read_u32_le().await.map_err(LinkError::broken)? as usize;
    let hash = stream.read_u64_le().await.map_err(LinkError::broken)?;
    check_size(head_bytes, count)?;
    let (mut head, mut values) = (vec![0; head_bytes], bytemuck::zeroed_vec(count));
    stream.read_exact(&mut head).await.map_err(LinkError::broken)?;
    stream.read_exact(bytemuck::cast_slice_mut(&mut values)).await.map_err(LinkError::broken)?;
    if xxh3_64_with_seed(bytemuck::cast_slice(&values), xxh3_64(&head)) != hash {
        return Err(LinkError::mismatch());
    }
    let head = postcard::from_bytes(&head);
    Ok((head.map_err(|error| LinkError::BadFrame(format!("it is malformed: {error}")))?, values))
}

pub(crate) async fn write_head(
    stream: &mut (impl AsyncWrite + Unpin),
    head: &impl Serialize,
) -> Result<(), LinkError> {
    write::<u32>(stream, head, &[]).await
}

pub(crate) async fn read_head<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<T, LinkError> {
    Ok(read::<T, u32>(stream).await?.0)
}

pub(crate) fn check_size(head_bytes: usize, values: usize) -> Result<(), LinkError> {
    if head_bytes > MAX_HEAD_BYTES || values > MAX_ROW_VALUES {
        return Err(LinkError::BadFrame(format!(
            "{head_bytes} bytes of step and {values} values are too many"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_flipped_bit_and_every_cut_is_refused() {
        let frame = Frame {
            number: 5,
            cargo: Cargo::Sampled(vec![Sampled { token: 9, logprobs: None }], Drafts::default()),
            rows: vec![1.5, -2.0],
            rows_sum: 7,
            urgent: false,
        };
        let mut wire = Vec::new();
        write(&mut wire, &frame, &frame.rows).await.unwrap();
        let (head, rows) = read::<Frame, f32>(&mut &wire[..]).await.unwrap();
        assert_eq!(Frame { rows, ..head }, frame);
        for bit in 0..wire.len() * 8 {
            let mut damaged = wire.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read::<Frame, f32>(&mut &damaged[..]).await.is_err(), "bit {bit}");
            assert!(read::<Frame, f32>(&mut &wire[..bit / 8]).await.is_err(), "cut at {}", bit / 8);
        }
    }
}
