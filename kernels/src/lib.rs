//! The [`Backend`] trait and its implementations.
//!
//! A worker loads weights into a backend, hands it one [`Program`], and then submits batches.

#![allow(unsafe_code, reason = "kernels use SIMD intrinsics and the CUDA driver")]

mod backend;
mod batch;
mod checksum;
#[cfg(test)]
mod conformance;
mod cpu;
mod cuda;
mod device;
mod program;
mod reference;
mod sampling;

pub use backend::{Backend, Error, Output, Result};
pub use batch::{Batch, PageTables};
pub use cpu::Cpu;
pub use cuda::Cuda;
pub use device::{Device, Probe};
pub use program::{
    Attend, Buffer, ExpertSet, Heads, Matrix, Mixture, Norm, Op, Operand, Parts, Program, Recur, Vector,
};
pub use reference::Reference;
