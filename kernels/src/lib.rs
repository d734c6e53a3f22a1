//! The [`Backend`] trait and its implementations.
//!
//! A worker loads weights into a backend, hands it one [`Program`], and then submits batches.

#![allow(unsafe_code, reason = "kernels use SIMD intrinsics and the CUDA driver")]

mod audit;
mod backend;
mod batch;
mod checksum;
#[cfg(test)]
mod conformance;
mod cpu;
mod cuda;
#[cfg(any(test, feature = "faults"))]
mod damage;
mod device;
mod peers;
mod program;
pub mod random;
mod reference;
mod sampling;
mod tap;
mod wgpu;

pub use audit::{Audited, History, Standing};
pub use backend::{Backend, Error, Output, Result};
pub use batch::{Batch, PageTables};
pub use cpu::Cpu;
pub use cuda::Cuda;
#[cfg(any(test, feature = "faults"))]
pub use damage::{Damage, Target};
pub use device::{Device, Probe};
pub use peers::Peers;
pub use program::{
    Attend, Buffer, ExpertSet, Heads, Matrix, Mixture, Norm, Op, Operand, Parts, Program, Recur, Vector,
};
pub use reference::Reference;
pub use sampling::shifted_seed;
pub use tap::{Recording, Tap};

pub use self::wgpu::Wgpu;
