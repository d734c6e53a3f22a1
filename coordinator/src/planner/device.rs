//! What the planner knows of a worker, and of the ways between workers.

use std::net::{IpAddr, SocketAddr};

use tandem_model::Sizes;

use super::Planner;

/// A frame from one thread to another, and from one process to another on the same host.
const HANDOVER: Link = Link { latency: 30e-6, bandwidth: 5e9 };
const LOOPBACK: Link = Link { latency: 100e-6, bandwidth: 1e9 };

#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    /// Seconds, one way.
    pub latency: f64,
    /// Bytes a second.
    pub bandwidth: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub name: String,
    pub memory: f64,
    /// These three are each the index of the first device that has the same: memory to draw on, cores or card to
    /// run on, and `sizes`.
    pub pool: usize,
    pub hardware: usize,
    pub backend: usize,
    /// How much of its hardware it keeps busy.
    pub part: f64,
    pub is_card: bool,
    /// Bytes of weights, and operations of a prompt, a second.
    pub bandwidth: f64,
    pub compute: f64,
    pub prefill_rows: usize,
    pub sizes: Sizes,
    /// Of its process, unless that is the coordinator's.
    pub address: Option<SocketAddr>,
    /// To the coordinator, and to the other ranks on its host.
    pub network: Link,
    pub bus: Link,
}

impl Link {
    const NONE: Self = Self { latency: 0.0, bandwidth: f64::INFINITY };

    fn then(self, other: Self) -> Self {
        Self { latency: self.latency + other.latency, bandwidth: self.bandwidth.min(other.bandwidth) }
    }
}

/// `None` for the coordinator's own.
pub(crate) fn host(address: Option<SocketAddr>) -> Option<IpAddr> {
    address.map(|address| address.ip()).filter(|host| !host.is_loopback())
}

impl Device {
    pub fn host(&self) -> Option<IpAddr> {
        host(self.address)
    }
}

/// Only links to the coordinator are measured, so two hosts count as joined by way of it.
fn network(from: Option<&Device>, to: Option<&Device>) -> Link {
    let [from, to] = [from, to].map(|device| device.filter(|device| device.host().is_some()));
    if from.map(Device::host) == to.map(Device::host) {
        return Link::NONE;
    }
    from.into_iter().chain(to).fold(Link::NONE, |link, device| link.then(device.network))
}

impl Planner<'_> {
    /// The way of a frame. `None` is the coordinator.
    pub(super) fn hop(&self, from: Option<usize>, to: Option<usize>) -> Link {
        let [from, to] = [from, to].map(|device| device.map(|device| &self.devices[device]));
        let [one, other] = [from, to].map(|device| device.and_then(|device| device.address));
        if one == other { HANDOVER } else { LOOPBACK.then(network(from, to)) }
    }

    /// The way of one rank's values to all the others, which is as slow as the slowest pair's.
    pub(super) fn sum_link(&self, ranks: &[usize]) -> Link {
        let mut slowest = Link::NONE;
        for (index, &one) in ranks.iter().enumerate() {
            for &other in &ranks[..index] {
                let (one, other) = (&self.devices[one], &self.devices[other]);
                let link = one.bus.then(other.bus).then(network(Some(one), Some(other)));
                let link = if one.is_card == other.is_card { link } else { link.then(HANDOVER) };
                slowest.latency = slowest.latency.max(link.latency);
                slowest.bandwidth = slowest.bandwidth.min(link.bandwidth / (ranks.len() - 1) as f64);
            }
        }
        slowest
    }

    /// A device's share of its pool, when those in `used` divide it.
    pub(crate) fn memory(&self, device: usize, used: &[usize]) -> f64 {
        let Device { memory, pool, .. } = self.devices[device];
        memory / used.iter().filter(|&&other| self.devices[other].pool == pool).count() as f64
    }

    /// How much of a device's hardware `ranks` ask for at once. Above one, they take turns.
    pub(super) fn crowding(&self, device: usize, ranks: &[usize]) -> f64 {
        let all = ranks.iter().map(|&other| &self.devices[other]);
        all.filter(|other| other.hardware == self.devices[device].hardware).map(|other| other.part).sum()
    }

    /// Two that cannot reach each other: a worker that joined over loopback listens nowhere else.
    pub(super) fn strangers(&self, used: &[usize]) -> Option<[usize; 2]> {
        let joined = |loopback: bool| {
            let is = |address: SocketAddr| address.ip().is_loopback() == loopback;
            used.iter().copied().find(|&device| self.devices[device].address.is_some_and(is))
        };
        Some([joined(true)?, joined(false)?])
    }
}
