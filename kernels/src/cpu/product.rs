//! The `f32` register tile behind float weights and both halves of attention.
//!
//! It keeps `ROWS` by `WIDTH` vectors of sums in registers. At each step it loads `WIDTH` vectors of the right
//! operand, and adds them to every row, times one broadcast value of the left. Each sum is taken in step
//! order, so the shape of the tile never changes a bit.

use super::simd::Simd;

/// Rows of `f32`, `stride` apart.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl Left<'_> {
    #[inline(always)]
    pub fn skip(self, rows: usize) -> Self {
        Self { values: &self.values[rows * self.stride..], ..self }
    }
}

/// `right` gives each step's vectors, and must be `#[inline(always)]`.
#[inline(always)]
pub fn product<S: Simd, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    left: Left,
    steps: usize,
    mut right: impl FnMut(usize) -> [S::Floats; WIDTH],
) -> [[S::Floats; WIDTH]; ROWS] {
    let values = &left.values[..(ROWS - 1) * left.stride + steps];
    let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
    for step in 0..steps {
        let vectors = right(step);
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `values` was cut to end with the last step of the last row.
            let factor = simd.splat(unsafe { *values.get_unchecked(row * left.stride + step) });
            for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                *sum = simd.fma(factor, vector, *sum);
            }
        }
    }
    sums
}
