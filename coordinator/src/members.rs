//! The workers that have joined.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Assignment, Device, Order};
use tokio::sync::mpsc;

use crate::planner;

pub(crate) type MemberId = u64;

pub(crate) struct Member {
    pub name: String,
    pub device: Device,
    /// Where it takes steps, unless it is in this process.
    pub address: Option<SocketAddr>,
    pub orders: mpsc::UnboundedSender<Order>,
}

pub(crate) enum News {
    Joined(MemberId, Member),
    Reported(MemberId, Kind),
    Left(MemberId),
}

impl Member {
    pub fn order(&self, assignment: Option<Assignment>) {
        // A worker that has gone is reported as having left.
        self.orders.send(Order { assignment }).ok();
    }

    /// A worker that joined over loopback listens nowhere else.
    pub fn reaches(&self, other: &Self) -> bool {
        self.address
            .zip(other.address)
            .is_none_or(|(own, other)| own.ip().is_loopback() == other.ip().is_loopback())
    }

    /// `None` for the coordinator's own host.
    fn host(&self) -> Option<IpAddr> {
        self.address.map(|address| address.ip()).filter(|host| !host.is_loopback())
    }
}

#[derive(Default)]
pub(crate) struct Members(pub BTreeMap<MemberId, Member>);

impl Members {
    /// A name that is taken gets a number, so that an error points at one worker.
    pub fn add(&mut self, id: MemberId, mut member: Member) -> &Member {
        let (wanted, mut number) = (member.name.clone(), 1);
        while self.0.values().any(|other| other.name == member.name) {
            number += 1;
            member.name = format!("{wanted}#{number}");
        }
        self.0.entry(id).or_insert(member)
    }

    pub fn remote(&self) -> usize {
        self.0.values().filter(|member| member.address.is_some()).count()
    }

    /// The devices to plan with, in the order of joining. Workers that draw on the same memory divide it.
    /// Load only ever lowers a measurement, so devices of one description all count as the fastest of them.
    pub fn devices(&self) -> Vec<planner::Device> {
        let device = |member: &Member| {
            let Device { memory_pool, memory, description, weight_growth, prefill_rows, .. } = &member.device;
            let shares =
                |other: &&Member| other.host() == member.host() && other.device.memory_pool == *memory_pool;
            let sharers = if memory_pool.is_empty() { 1 } else { self.0.values().filter(shares).count() };
            let alike = self.0.values().filter(|other| other.device.description == *description);
            planner::Device {
                memory: memory / sharers as u64,
                bandwidth: alike.map(|other| other.device.bandwidth).fold(0.0, f64::max),
                weight_growth: *weight_growth,
                prefill_rows: *prefill_rows as usize,
                remote: member.address.is_some(),
            }
        };
        self.0.values().map(device).collect()
    }
}
