//! What is worked out for a whole block of a panel, before its groups are unpacked one by one.
//!
//! For all groups at once, the shifts that find the scales are constants, a codebook stays in registers, and the
//! loop over the groups is left with no branch.

use bytemuck::{Pod, Zeroable};

use super::{Block, Codes, GROUP, LANES, Line, Quantized, Simd, unrolled};

const MOST_GROUPS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Opened {
    /// By group, half and part: a scale and a minimum.
    factors: [[[[[f32; LANES]; 2]; 2]; 2]; MOST_GROUPS],
    /// By half, what [`Quantized::look_up`] found.
    entries: [[Line; 4 * MOST_GROUPS]; 2],
}

/// One group of 16 rows.
#[derive(Clone, Copy)]
pub struct Unpacked<'a, S: Simd> {
    pub codes: Codes<S>,
    /// For each part, a scale and a minimum.
    pub factors: &'a [[[f32; LANES]; 2]; 2],
}

impl Opened {
    #[inline(always)]
    pub fn read<S: Simd, F: Quantized>(&mut self, simd: S, lines: &[Line], half: usize) {
        let block = Block::new::<F>(simd, lines, half);
        F::look_up(block, &mut self.entries[half]);
        unrolled!(S, group in ..F::FORMAT.block_values() / GROUP => {
            for (part, [scale, minimum]) in self.factors[group][half][..F::SCALES].iter_mut().enumerate() {
                *scale = simd.float_lanes(F::scale(block, group, part));
                if F::MINIMUMS {
                    *minimum = simd.float_lanes(F::minimum(block, group, part));
                }
            }
        });
    }

    /// `lines` are those that were last read for this half.
    #[inline(always)]
    pub fn unpack<S: Simd, F: Quantized>(
        &self,
        simd: S,
        lines: &[Line],
        group: usize,
        half: usize,
    ) -> Unpacked<'_, S> {
        let block = Block { entries: &self.entries[half], ..Block::new::<F>(simd, lines, half) };
        Unpacked { codes: F::codes(block, group), factors: &self.factors[group][half] }
    }
}
