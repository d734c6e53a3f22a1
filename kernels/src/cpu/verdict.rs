//! The faults of one batch, as its operations find them.

use tandem_step::Fault;

use super::Weights;
use super::activations::Scaling;
use super::panels::Panels;
use super::simd::{Simd, Tier, enter, on_tier};
use crate::checksum::checksum;
use crate::{Norm, Vector};

pub struct Verdict<'a> {
    pub tier: Tier,
    pub weights: &'a Weights,
    pub checked: bool,
    /// The site that last wrote the rows that the next norm reads.
    pub writer: &'a str,
    pub faults: Vec<Fault>,
}

impl<'a> Verdict<'a> {
    /// Takes the outcome of comparing checksums.
    pub fn require(&mut self, intact: bool, fault: fn(String) -> Fault, site: &str) {
        if self.checked && !intact && !self.faults.contains(&fault(site.into())) {
            self.faults.push(fault(site.into()));
        }
    }

    pub fn matrix(&mut self, intact: bool, matrix: &Panels) {
        self.require(intact, Fault::Weights, &matrix.name);
    }

    /// Takes whether the last writer's rows are finite. Only the first site that fails is to blame.
    pub fn finite(&mut self, finite: bool) {
        if !finite && !self.faults.iter().any(|fault| matches!(fault, Fault::NotFinite(_))) {
            self.faults.push(Fault::NotFinite(self.writer.into()));
        }
    }

    /// Looks at rows that no norm is about to read.
    pub fn look_at(&mut self, rows: &[f32]) {
        let finite =
            on_tier!(self.tier, |simd| enter!(simd, rows.iter().fold(true, |all, x| all & x.is_finite())));
        self.finite(finite);
    }

    pub fn vector(&mut self, vector: Vector) -> &'a [f32] {
        let vector = &self.weights.vectors[vector.0];
        if self.checked {
            let sum = on_tier!(self.tier, |simd| enter!(simd, checksum(&vector.values)));
            self.require(sum == vector.sum, Fault::Weights, &vector.name);
        }
        &vector.values
    }

    pub fn scaling(&mut self, norm: Norm) -> Scaling<'a> {
        Scaling { weights: self.vector(norm.weight), epsilon: norm.epsilon }
    }
}
