//! What the converters into Tandem's own formats share.

/// The values that share one of NVFP4's E4M3 scales.
pub const NVFP4_GROUP: usize = 16;

/// Element `index` of an array of little-endian 32-bit words.
pub fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// Byte `i` takes nibble `i` of `low` as its low half and nibble `i` of `high` as its high half.
pub fn interleave(low: u32, high: u32) -> [u8; 8] {
    let spread = |word: u32| {
        let halves = (u64::from(word) | u64::from(word) << 16) & 0x0000_ffff_0000_ffff;
        let pairs = (halves | halves << 8) & 0x00ff_00ff_00ff_00ff;
        (pairs | pairs << 4) & 0x0f0f_0f0f_0f0f_0f0f
    };
    (spread(low) | spread(high) << 4).to_le_bytes()
}
