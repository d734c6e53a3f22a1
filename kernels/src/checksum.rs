//! The checksum of weights and KV: a wrapping sum of 32-bit words. It does not depend on order, so a kernel
//! can add up whatever it streams, in pieces and on many threads. Any single flipped bit changes it.

/// A last word that is incomplete counts as if padded with zeros.
pub(crate) fn checksum<T: bytemuck::NoUninit>(values: &[T]) -> u32 {
    let (words, rest) = bytemuck::cast_slice::<T, u8>(values).as_chunks();
    let last = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    words.iter().fold(last, |sum, word| sum.wrapping_add(u32::from_le_bytes(*word)))
}
