//! The part of a tensor that one rank holds.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::recipe::fill;
use crate::{Result, Tensor};

/// What a worker asks for: one of the tensors that [`crate::ModelSpec::weights`] names, or a part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    pub name: String,
    pub cut: Cut,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cut {
    Whole,
    Rows(Runs),
    /// These begin and end between blocks, so that no value changes.
    Columns(Runs),
}

/// The same `ranges` of every `period` rows or columns. They are in order, and do not overlap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Runs {
    pub period: usize,
    pub ranges: Vec<Range<usize>>,
}

impl fmt::Display for Piece {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.cut {
            Cut::Whole => write!(formatter, "{}", self.name),
            Cut::Rows(runs) => write!(formatter, "{} (rows {:?})", self.name, runs.ranges),
            Cut::Columns(runs) => write!(formatter, "{} (columns {:?})", self.name, runs.ranges),
        }
    }
}

impl Runs {
    /// Joins ranges that touch.
    pub(crate) fn new(period: usize, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut joined = Vec::<Range<usize>>::new();
        for range in ranges {
            match joined.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => joined.push(range),
            }
        }
        Self { period, ranges: joined }
    }

    /// How many of `length` it keeps.
    fn kept(&self, length: usize) -> usize {
        length / self.period * self.ranges.iter().map(Range::len).sum::<usize>()
    }

    /// Whether it can be taken from `length` values that are stored in blocks of `block`.
    pub(crate) fn fits(&self, length: usize, block: usize) -> bool {
        let edges = || self.ranges.iter().flat_map(|range| [range.start, range.end]).chain([self.period]);
        let taken = !self.ranges.is_empty() && !self.ranges.iter().any(Range::is_empty);
        taken
            && edges().is_sorted()
            && edges().all(|edge| edge.is_multiple_of(block))
            && length.is_multiple_of(self.period)
    }
}

impl Cut {
    /// The shape of what it takes from a tensor of this shape.
    pub(crate) fn shape(&self, (rows, columns): (usize, usize)) -> (usize, usize) {
        match self {
            Self::Whole => (rows, columns),
            Self::Rows(runs) => (runs.kept(rows), columns),
            Self::Columns(runs) => (rows, runs.kept(columns)),
        }
    }

    pub(crate) fn check(&self, name: &str, (rows, columns): (usize, usize), block: usize) -> Result<()> {
        let fits = match self {
            Self::Whole => true,
            Self::Rows(runs) => runs.fits(rows, 1),
            Self::Columns(runs) => runs.fits(columns, block),
        };
        ensure(fits, || format!("the cut of tensor {name} does not fit its shape or its blocks"))
    }

    /// The cut has been checked. One run of rows shares the tensor's bytes.
    pub(crate) fn take(&self, tensor: Tensor) -> Result<Tensor> {
        let (format, stored) = (tensor.format(), tensor.bytes());
        let (runs, values, size) = match self {
            Self::Whole => return Ok(tensor),
            Self::Rows(runs) => (runs, 1, tensor.row(0).len()),
            Self::Columns(runs) => (runs, format.block_values(), format.block_bytes()),
        };
        let offset = |index: usize| index / values * size;
        let (period, kept) = (offset(runs.period), offset(runs.kept(runs.period)));
        let bytes = match &runs.ranges[..] {
            [only] if period == stored.len() => stored.slice(offset(only.start)..offset(only.end)),
            ranges => fill(stored.len() / period, kept, |index, mut bytes| {
                for range in ranges {
                    let run = &stored[index * period..][offset(range.start)..offset(range.end)];
                    bytes.split_off_mut(..run.len()).expect("the runs add up").copy_from_slice(run);
                }
                Ok(())
            })?,
        };
        let (rows, columns) = self.shape((tensor.rows(), tensor.columns()));
        Tensor::new(format, rows, columns, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    #[test]
    fn a_cut_keeps_its_values_in_every_format() {
        fastrand::seed(1);
        let runs = |unit| Runs::new(4 * unit, [0..unit, 2 * unit..3 * unit, 3 * unit..4 * unit]);
        for &format in Format::ALL {
            let (rows, columns, block) = (8, 8 * format.block_values(), format.block_values());
            let bytes = (0..format.size(rows, columns).unwrap()).map(|_| fastrand::u8(..));
            let tensor = Tensor::new(format, rows, columns, Vec::from_iter(bytes)).unwrap();
            let bits = |tensor: &Tensor| tensor.decode().into_iter().map(f32::to_bits);
            for (cut, unit) in [(Cut::Rows(runs(1)), columns), (Cut::Columns(runs(block)), block)] {
                cut.check("it", (rows, columns), block).unwrap();
                let kept = bits(&tensor).enumerate().filter(|(index, _)| index / unit % 4 != 1);
                assert!(bits(&cut.take(tensor.clone()).unwrap()).eq(kept.map(|it| it.1)), "{format}");
            }
        }
    }

    #[test]
    fn a_cut_that_does_not_fit_is_refused() {
        let refused = |period, edges: &[[usize; 2]]| {
            let ranges = edges.iter().map(|&[start, end]| start..end).collect();
            Cut::Columns(Runs { period, ranges }).check("it", (4, 128), 32).is_err()
        };
        assert!(!refused(64, &[[32, 64]]));
        assert!(refused(64, &[[16, 48]]) && refused(64, &[[32, 96]]) && refused(96, &[[0, 32]]));
        assert!(refused(0, &[[0, 0]]) && refused(64, &[]) && refused(64, &[[32, 64], [0, 32]]));
    }
}
