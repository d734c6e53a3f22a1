//! How much a QUIC connection may have in flight.
//!
//! Cubic takes each lost packet for congestion, and so gets a hundredth of a gigabit link that loses 1% at random, as
//! Wi-Fi may. This backs off only when a round trip loses several times that, which a full queue soon does.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use quinn::congestion::{Controller, ControllerFactory};
use quinn_proto::RttEstimator;

/// A decode step's activations go out at once.
const FIRST_WINDOW: u64 = 256 << 10;
const LEAST_WINDOW: u64 = 32 << 10;
/// Ten gigabits at 6 ms.
const MOST_WINDOW: u64 = 8 << 20;
const TOLERATED_LOSS: f64 = 0.04;

#[derive(Clone)]
struct Window {
    bytes: u64,
    /// When it last shrank. Packets that were sent before then say nothing of its size now.
    since: Instant,
    acknowledged: u64,
    lost: u64,
    /// Whether the window has held anything back since it was last judged.
    filled: bool,
    has_shrunk: bool,
}

impl Window {
    fn new(now: Instant) -> Self {
        Self { bytes: FIRST_WINDOW, since: now, acknowledged: 0, lost: 0, filled: false, has_shrunk: false }
    }

    /// Judges the window once as much as it holds has been accounted for.
    fn settle(&mut self, now: Instant) {
        let total = self.acknowledged + self.lost;
        if total < self.bytes {
            return;
        }
        if self.lost as f64 > TOLERATED_LOSS * total as f64 {
            (self.bytes, self.has_shrunk, self.since) = (self.bytes / 4 * 3, true, now);
        } else if self.filled {
            self.bytes += if self.has_shrunk { self.bytes / 16 } else { self.bytes };
        }
        self.bytes = self.bytes.clamp(LEAST_WINDOW, MOST_WINDOW);
        (self.acknowledged, self.lost, self.filled) = (0, 0, false);
    }
}

impl Controller for Window {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, _: &RttEstimator) {
        if sent >= self.since {
            self.acknowledged += bytes;
            self.filled |= !app_limited;
            self.settle(now);
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost_bytes: u64) {
        if persistent {
            *self = Self { bytes: LEAST_WINDOW, ..Self::new(now) };
        } else if sent >= self.since {
            self.lost += lost_bytes;
            self.settle(now);
        }
    }

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        self.bytes
    }

    fn initial_window(&self) -> u64 {
        FIRST_WINDOW
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

pub(crate) struct Windows;

impl ControllerFactory for Windows {
    fn build(self: Arc<Self>, now: Instant, _: u16) -> Box<dyn Controller> {
        Box::new(Window::new(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after many round trips over a path that holds `capacity` bytes, and loses `chance` of the rest.
    fn settled(capacity: u64, chance: f64) -> u64 {
        let mut window = Window::new(Instant::now());
        for _ in 0..200 {
            window.acknowledged = (window.bytes.min(capacity) as f64 * (1.0 - chance)) as u64;
            (window.lost, window.filled) = (window.bytes - window.acknowledged, true);
            window.settle(Instant::now());
        }
        window.bytes
    }

    #[test]
    fn the_window_follows_the_path_and_not_random_loss() {
        for (capacity, chance) in [(100_000, 0.0), (1_250_000, 0.0), (1_250_000, 0.01)] {
            let share = settled(capacity, chance) as f64 / capacity as f64;
            assert!((0.7..1.15).contains(&share), "{share} of {capacity}");
        }
        assert_eq!(settled(1_250_000, 0.5), LEAST_WINDOW);
    }
}
