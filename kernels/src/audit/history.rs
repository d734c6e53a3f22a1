//! What the audits have found of one device's kernels. It outlives the plans that the device is loaded for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::judge::Finding;

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<BTreeMap<String, Standing>>>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub audits: u64,
    /// The audits that would have failed if every result had been 5% too large.
    pub sharp_audits: u64,
    /// The largest error, as a share of its tolerance.
    pub worst: f32,
}

impl Standing {
    /// It is not used again.
    pub fn condemned(&self) -> bool {
        self.worst > 1.0
    }
}

impl History {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Standing>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each kernel that has been audited, by its phase and name.
    pub fn standings(&self) -> BTreeMap<String, Standing> {
        self.lock().clone()
    }

    pub(super) fn note(&self, label: &str, finding: Finding) {
        let mut standings = self.lock();
        let standing = standings.entry(label.into()).or_default();
        standing.audits += 1;
        standing.sharp_audits += u64::from(finding.is_sharp());
        standing.worst = standing.worst.max(finding.excess);
    }
}
