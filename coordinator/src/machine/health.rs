//! Which devices keep failing.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::members::MemberId;

/// How long a strike counts, and a quarantine lasts.
const MEMORY: Duration = Duration::from_secs(600);
/// Strikes within that time, or with no token between them, that make a device unreliable.
const FREQUENT: usize = 5;
const IN_A_ROW: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Sound,
    /// It is used only if the model does not fit without it.
    Unreliable,
    /// It is not used.
    Broken,
}

#[derive(Default)]
struct Record {
    strikes: VecDeque<Duration>,
    in_a_row: usize,
    broken: bool,
    cause: String,
}

#[derive(Default)]
pub(super) struct Health(BTreeMap<MemberId, Record>);

impl Health {
    pub fn strike(&mut self, member: MemberId, cause: &str, now: Duration) {
        let record = self.0.entry(member).or_default();
        record.strikes.retain(|&time| time + MEMORY > now);
        record.strikes.push_back(now);
        record.strikes.drain(..record.strikes.len().saturating_sub(FREQUENT));
        record.in_a_row += 1;
        record.broken |= record.in_a_row >= 2 * IN_A_ROW;
        record.cause = cause.into();
    }

    pub fn condemn(&mut self, member: MemberId, cause: &str, now: Duration) {
        self.strike(member, cause, now);
        self.0.entry(member).or_default().broken = true;
    }

    /// The member has had a part in a token.
    pub fn credit(&mut self, worked: impl Fn(MemberId) -> bool) {
        self.0.iter_mut().filter(|(id, _)| worked(**id)).for_each(|(_, record)| record.in_a_row = 0);
    }

    pub fn standing(&self, member: MemberId) -> Standing {
        match self.0.get(&member) {
            Some(record) if record.broken => Standing::Broken,
            Some(record) if record.strikes.len() >= FREQUENT || record.in_a_row >= IN_A_ROW => {
                Standing::Unreliable
            }
            _ => Standing::Sound,
        }
    }

    /// The last strike's cause, and when the record ends.
    pub fn sentence(&self, member: MemberId) -> Option<(&str, Duration)> {
        let record = self.0.get(&member)?;
        Some((&record.cause, *record.strikes.back()? + MEMORY))
    }

    pub fn forget(&mut self, member: MemberId) {
        self.0.remove(&member);
    }

    /// Returns whether a record has ended.
    pub fn expire(&mut self, now: Duration) -> bool {
        let ended = |record: &Record| record.strikes.back().is_none_or(|&time| time + MEMORY <= now);
        self.0.extract_if(.., |_, record| ended(record)).count() > 0
    }
}
