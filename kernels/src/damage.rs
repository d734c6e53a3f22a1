//! Ways to break a backend on purpose. Only tests are built with them.

use tandem_step::Phase;

use crate::{Matrix, Op, Vector};

#[derive(Clone, Debug, PartialEq)]
pub enum Damage {
    /// Flips one bit where it is kept on the device. `bit` wraps round at the end of the target.
    Flip { target: Target, bit: u64 },
    /// From now on the fast kernel of operation `op` computes `with` in this phase. `with` differs only in scalars,
    /// and in weights of the same shapes and formats. Plain code still sees the program's own operation.
    Replace { op: usize, phase: Phase, with: Op },
}

/// The bits of a target include padding, but its bit 0 is never that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Bit 0 is in what the first row, of the first expert if there are experts, is computed from.
    Matrix(Matrix),
    Vector(Vector),
    /// One page of the program's `cache`th cache. Bit 0 is in the page's first token.
    Keys {
        cache: usize,
        page: u32,
    },
    Values {
        cache: usize,
        page: u32,
    },
    /// The matrices of the program's `state`th DeltaNet operation.
    State {
        state: usize,
        slot: u32,
    },
    /// There, the inputs that the convolution keeps.
    History {
        state: usize,
        slot: u32,
    },
}
