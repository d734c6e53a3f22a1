//! Plain decoders for the formats whose codes are numbers. Every backend is held to these.

use std::array::from_fn;

/// Fills each `VALUES` values from a block of `BYTES` bytes.
pub fn each<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES]) -> [f32; VALUES],
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        *values = decode(block);
    }
}

pub fn half(bytes: &[u8]) -> f32 {
    half::f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Code `index` among codes of `bits` bits, where each run of `run` bytes holds `run` consecutive codes in
/// its lowest bits, the next `run` codes in the bits above, and so on.
pub fn code(bytes: &[u8], bits: usize, run: usize, index: usize) -> u8 {
    let per_run = run * 8 / bits;
    bytes[index / per_run * run + index % run] >> (index % per_run / run * bits) & ((1 << bits) - 1)
}

pub fn f32(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block| [f32::from_le_bytes(*block)]);
}

pub fn f16(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 2]| [half(block)]);
}

pub fn bf16(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block| [half::bf16::from_le_bytes(*block).to_f32()]);
}

pub fn q4_0(bytes: &[u8], values: &mut [f32]) {
    each::<18, 32>(bytes, values, |block| {
        let scale = half(block);
        from_fn(|i| scale * (f32::from(code(&block[2..], 4, 16, i)) - 8.0))
    });
}

pub fn q5_0(bytes: &[u8], values: &mut [f32]) {
    each::<22, 32>(bytes, values, |block| {
        let scale = half(block);
        from_fn(|i| scale * (f32::from(code(&block[6..], 4, 16, i) | code(&block[2..], 1, 1, i) << 4) - 16.0))
    });
}

pub fn q8_0(bytes: &[u8], values: &mut [f32]) {
    each::<34, 32>(bytes, values, |block| {
        let scale = half(block);
        from_fn(|i| scale * f32::from(block[2 + i].cast_signed()))
    });
}

/// Q4_K and Q5_K: two halves, then a 6-bit scale and a 6-bit minimum for each 32 values.
fn with_minimums(block: &[u8], code: impl Fn(usize) -> u8) -> [f32; 256] {
    let packed = &block[4..16];
    let groups: [(f32, f32); 8] = from_fn(|group| {
        let (scale, minimum) = if group < 4 {
            (packed[group] & 63, packed[group + 4] & 63)
        } else {
            let low = packed[group + 4];
            (low & 15 | packed[group - 4] >> 6 << 4, low >> 4 | packed[group] >> 6 << 4)
        };
        (half(block) * f32::from(scale), half(&block[2..]) * f32::from(minimum))
    });
    from_fn(|i| groups[i / 32].0 * f32::from(code(i)) - groups[i / 32].1)
}

pub fn q4_k(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 144]| with_minimums(block, |i| code(&block[16..], 4, 32, i)));
}

pub fn q5_k(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 176]| {
        with_minimums(block, |i| code(&block[48..], 4, 32, i) | code(&block[16..], 1, 32, i) << 4)
    });
}

pub fn q6_k(bytes: &[u8], values: &mut [f32]) {
    each::<210, 256>(bytes, values, |block| {
        let scale = half(&block[208..]);
        from_fn(|i| {
            let code = code(block, 4, 64, i) | code(&block[128..], 2, 32, i) << 4;
            scale * f32::from(block[192 + i / 16].cast_signed()) * (f32::from(code) - 32.0)
        })
    });
}

pub fn q4_1(bytes: &[u8], values: &mut [f32]) {
    each::<20, 32>(bytes, values, |block| {
        let (scale, offset) = (half(block), half(&block[2..]));
        from_fn(|i| scale * f32::from(code(&block[4..], 4, 16, i)) + offset)
    });
}

pub fn q5_1(bytes: &[u8], values: &mut [f32]) {
    each::<24, 32>(bytes, values, |block| {
        let (scale, offset) = (half(block), half(&block[2..]));
        from_fn(|i| scale * f32::from(code(&block[8..], 4, 16, i) | code(&block[4..], 1, 1, i) << 4) + offset)
    });
}

pub fn q2_k(bytes: &[u8], values: &mut [f32]) {
    each::<84, 256>(bytes, values, |block| {
        let (scale, minimum) = (half(&block[80..]), half(&block[82..]));
        from_fn(|i| {
            let both = block[i / 16];
            scale * f32::from(both & 15) * f32::from(code(&block[16..], 2, 32, i))
                - minimum * f32::from(both >> 4)
        })
    });
}

pub fn q3_k(bytes: &[u8], values: &mut [f32]) {
    each::<110, 256>(bytes, values, |block| {
        let scale =
            |group| f32::from(code(&block[96..], 4, 8, group) | code(&block[104..], 2, 4, group) << 4) - 32.0;
        let scales: [f32; 16] = from_fn(|group| half(&block[108..]) * scale(group));
        from_fn(|i| {
            scales[i / 16] * (f32::from(code(&block[32..], 2, 32, i) | code(block, 1, 32, i) << 2) - 4.0)
        })
    });
}

pub fn int4<const BYTES: usize, const VALUES: usize>(bytes: &[u8], values: &mut [f32]) {
    each::<BYTES, VALUES>(bytes, values, |block| {
        let (scale, zero) = (half(block), f32::from(block[2]));
        from_fn(|i| scale * (f32::from(code(&block[3..], 4, 16, i)) - zero))
    });
}
