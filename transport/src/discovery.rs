//! Finding a coordinator on the local network, by mDNS.
//!
//! A coordinator goes by a new random name at each start, beside a hash of that name under a key from the token. So a
//! worker can tell its own cluster from others, and nobody else learns anything. TLS still decides whom to trust.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use mdns_sd::{IfKind, ResolvedService, ServiceDaemon, ServiceEvent, ServiceInfo};

use crate::identity::random;
use crate::{DialError, Identity};

const SERVICE: &str = "_tandem._tcp.local.";
const MARK: &str = "mark";
const MDNS_GROUP: (Ipv4Addr, u16) = (Ipv4Addr::new(224, 0, 0, 251), 5353);
/// A search asks three times in this time. One long search would ask ever more rarely.
const SEARCH: Duration = Duration::from_secs(4);
/// After the first answer, for those from other interfaces.
const LINGER: Duration = Duration::from_millis(100);

/// A thread that speaks mDNS until this is dropped.
pub struct Responder(ServiceDaemon);

impl Responder {
    fn start() -> mdns_sd::Result<Self> {
        let responder = Self(ServiceDaemon::new()?);
        responder.0.disable_interface(vec![IfKind::LoopbackV4, IfKind::LoopbackV6])?;
        Ok(responder)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.0.shutdown().ok();
    }
}

/// Advertises a coordinator on the interfaces that it listens on. On loopback it does nothing.
pub fn advertise(address: SocketAddr, identity: &Identity) -> io::Result<Option<Responder>> {
    let host = address.ip().to_canonical();
    if host.is_loopback() {
        return Ok(None);
    }
    let name = format!("tandem-{:016x}", u64::from_le_bytes(random()?));
    let register = || {
        let (responder, mark) = (Responder::start()?, [(MARK, identity.mark(&name))]);
        let hosts = Vec::from_iter((!host.is_unspecified()).then_some(host));
        let mut service = ServiceInfo::new(
            SERVICE,
            &name,
            &format!("{name}.local."),
            &hosts[..],
            address.port(),
            &mark[..],
        )?;
        // Nobody else has this name, so the second that it takes to ask is saved.
        service.set_requires_probe(false);
        if host == Ipv4Addr::UNSPECIFIED {
            responder.0.disable_interface(IfKind::IPv6)?;
        }
        responder.0.register(if hosts.is_empty() { service.enable_addr_auto() } else { service })?;
        Ok::<_, mdns_sd::Error>(Some(responder))
    };
    register().map_err(io::Error::other)
}

/// The addresses of coordinators that claim to hold this token, the likeliest first. It blocks for some seconds.
pub fn discover(identity: &Identity) -> Result<Vec<SocketAddr>, DialError> {
    let failed = |error: mdns_sd::Error| DialError::NotFound(format!("mDNS failed: {error}"));
    let responder = Responder::start().map_err(failed)?;
    let events = responder.0.browse(SERVICE).map_err(failed)?;
    let (mut deadline, mut own, mut foreign) = (Instant::now() + SEARCH, BTreeSet::new(), BTreeSet::new());
    while Instant::now() < deadline
        && let Ok(event) = events.recv_deadline(deadline)
    {
        let ServiceEvent::ServiceResolved(service) = event else { continue };
        let name = service.fullname.split('.').next().unwrap_or_default();
        let is_own = service.get_property_val_str(MARK) == Some(&identity.mark(name));
        if is_own { &mut own } else { &mut foreign }.extend(addresses(&service));
        if !own.is_empty() {
            deadline = deadline.min(Instant::now() + LINGER);
        }
    }
    if own.is_empty() {
        return Err(DialError::NotFound(match foreign.first() {
            Some(other) => format!("the one at {other} has a different join token"),
            None => "start one with --cluster 0.0.0.0:7070, or name it by --join".into(),
        }));
    }
    // Other workers must reach this one where it faces the coordinator, which they cannot on a container bridge.
    let (main, mut own) = (facing(MDNS_GROUP.into()).ok(), Vec::from_iter(own));
    own.sort_by_cached_key(|&address| facing(address).ok() != main);
    Ok(own)
}

/// Not those of IPv6 that mean something only with an interface, which differs from host to host.
fn addresses(service: &ResolvedService) -> impl Iterator<Item = SocketAddr> {
    let hosts = service.addresses.iter().map(|host| host.to_ip_addr());
    let hosts = hosts.filter(|host| !matches!(host, IpAddr::V6(host) if host.is_unicast_link_local()));
    hosts.map(|host| (host, service.port).into())
}

/// This host's address on the interface that leads to `other`. Nothing is sent.
pub fn facing(other: SocketAddr) -> io::Result<IpAddr> {
    let any = if other.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
    socket.connect(other)?;
    Ok(socket.local_addr()?.ip())
}
