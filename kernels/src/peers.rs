//! The other ranks of a tensor split, and the sums over them that the host makes.

use crate::checksum::checksum;
use crate::{Error, Result};

/// One rank's way to the others.
pub trait Peers: Send {
    fn rank(&self) -> usize;

    fn ranks(&self) -> usize;

    /// Gives `own` to every other rank, and calls `each` with every rank's words in order, this one's among them.
    /// All ranks make the same exchanges, though their lengths may differ. It fails rather than wait for ever.
    fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> Result<()>;
}

/// Every rank's words. Each backend's `prepare` starts with one such exchange, in which it may say what it is.
pub(crate) fn hear(peers: &mut dyn Peers, own: &[u32]) -> Result<Vec<Vec<u32>>> {
    let mut all = Vec::new();
    peers.exchange(own, &mut |_, words| all.push(words.to_vec())).map(|()| all)
}

/// [`Peers::exchange`] for rank `r`'s `lengths(r)` values.
fn exchange(
    peers: &mut dyn Peers,
    own: &[f32],
    lengths: impl Fn(usize) -> usize,
    mut each: impl FnMut(usize, &[f32]),
) -> Result<()> {
    let mut strange = None;
    peers.exchange(bytemuck::cast_slice(own), &mut |rank, words| match words.len() == lengths(rank) {
        true => each(rank, bytemuck::cast_slice(words)),
        false => strange = Some(rank),
    })?;
    strange.map_or(Ok(()), |rank| Err(Error::BadStep(format!("rank {rank} is at another operation"))))
}

/// Does [`crate::Op::Sum`], and returns the result's checksum. `last` is the last result, unless this is the `first`.
pub(crate) fn sum(peers: &mut dyn Peers, first: bool, residual: &mut [f32], last: &mut [f32]) -> Result<u32> {
    let length = residual.len();
    if first {
        let lengths = |rank| if rank == 0 { length } else { 0 };
        let own = &residual[..lengths(peers.rank())];
        exchange(peers, own, lengths, |_, values| last[..values.len()].copy_from_slice(values))?;
    } else {
        residual.iter_mut().zip(&*last).for_each(|(value, last)| *value -= last);
        exchange(
            peers,
            residual,
            |_| length,
            |_, changes| {
                last.iter_mut().zip(changes).for_each(|(value, change)| *value += change);
            },
        )?;
    }
    residual.copy_from_slice(&last[..length]);
    Ok(checksum(residual))
}

/// Fills the first rank's `logits` with whole rows, from each rank's `own` rows of its share of the vocabulary.
pub(crate) fn gather(peers: &mut dyn Peers, shares: &[usize], own: &[f32], logits: &mut [f32]) -> Result<()> {
    let (leads, draws, vocab) = (peers.rank() == 0, own.len() / shares[peers.rank()], shares.iter().sum());
    exchange(
        peers,
        own,
        |rank| draws * shares[rank],
        |rank, values| {
            let first: usize = shares[..rank].iter().sum();
            for (row, part) in logits.chunks_mut(vocab).zip(values.chunks(shares[rank])).filter(|_| leads) {
                row[first..][..part.len()].copy_from_slice(part);
            }
        },
    )
}
