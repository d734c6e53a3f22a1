//! The workers that have joined.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{Device, Link, Order};
use tokio::sync::mpsc;

pub(crate) type MemberId = u64;
pub(crate) type Orders = mpsc::UnboundedSender<Order>;

#[derive(Clone)]
pub(crate) struct Member {
    pub name: String,
    pub device: Device,
    /// Where it takes steps, unless it is in this process.
    pub address: Option<SocketAddr>,
    /// To the coordinator, unless it is in this process.
    pub link: Option<Link>,
}

pub(crate) enum News {
    Joined(MemberId, Member, Orders),
    Reported(MemberId, Kind),
    Left(MemberId),
}

#[derive(Default)]
pub(crate) struct Members(pub BTreeMap<MemberId, Member>);

impl Members {
    /// A name that is taken gets a number, so that an error points at one worker.
    pub fn add(&mut self, id: MemberId, mut member: Member) {
        let (wanted, mut number) = (member.name.clone(), 1);
        while self.0.values().any(|other| other.name == member.name) {
            number += 1;
            member.name = format!("{wanted}#{number}");
        }
        self.0.insert(id, member);
    }

    pub fn remote(&self) -> usize {
        self.0.values().filter(|member| member.address.is_some()).count()
    }
}
