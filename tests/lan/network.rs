//! Hosts in network namespaces of their own, joined by a switch in this process that can delay, lose and cut.
//!
//! Nothing touches the machine's own interfaces, and the namespaces end with the test.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// A `virtio_net_hdr` comes before each frame, so that the system can hand over many packets as one.
const HEADER_BYTES: usize = 10;

/// Every link is a gigabit. Delay and loss are between any two hosts, each way.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    pub delay: Duration,
    pub loss: f64,
}

pub const GIGABIT: Links = Links { delay: Duration::ZERO, loss: 0.0 };
pub const DELAYED: Links = Links { delay: Duration::from_millis(5), ..GIGABIT };
pub const LOSSY: Links = Links { loss: 0.01, ..DELAYED };

pub struct Host {
    pub address: String,
    namespace: File,
    cable: File,
    /// The bytes that may still reach it. Once they are spent, nothing passes either way.
    allowance: AtomicI64,
}

pub struct Lan(Arc<Vec<Host>>);

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn shell(script: &str) -> io::Result<()> {
    let output = Command::new("sh").args(["-ec", script]).output()?;
    let failure = || io::Error::other(String::from_utf8_lossy(&output.stderr));
    output.status.success().ok_or_else(failure)
}

#[allow(unsafe_code)]
impl Host {
    /// Moves the calling thread to a new namespace.
    fn new(index: usize, links: Links) -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
        let cable = File::options().read(true).write(true).open("/dev/net/tun")?;
        // An `ifreq`: a name, and then flags.
        let mut request = [0u8; 40];
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
        request[..4].copy_from_slice(b"eth0");
        request[16..18].copy_from_slice(&flags.to_ne_bytes());
        // Packets must be lost one by one.
        let offloads = if links.loss > 0.0 { 0 } else { libc::TUN_F_CSUM | libc::TUN_F_TSO4 };
        // SAFETY: the request has the size of an `ifreq`, and the other call takes a number.
        unsafe {
            check(libc::ioctl(cable.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()))?;
            check(libc::ioctl(cable.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)))?;
        }
        let address = format!("10.7.0.{}", index + 1);
        shell(&format!(
            "ip link set lo up
            ip link set eth0 address 02:00:00:00:00:{index:02x} txqueuelen 4000 up
            ip address add {address}/24 dev eth0
            tc qdisc add dev eth0 root tbf rate 1gbit burst 256k latency 10ms overhead 24"
        ))?;
        let namespace = File::open("/proc/thread-self/ns/net")?;
        Ok(Self { address, namespace, cable, allowance: i64::MAX.into() })
    }

    /// Whatever `work` starts or connects to is on this host.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            // SAFETY: it takes no pointer.
            check(unsafe { libc::setns(self.namespace.as_raw_fd(), libc::CLONE_NEWNET) }).unwrap();
            work()
        };
        thread::scope(|scope| {
            scope.spawn(enter).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub fn cut_after(&self, bytes: usize) {
        self.allowance.store(bytes as i64, Relaxed);
    }

    pub fn is_cut(&self) -> bool {
        self.allowance.load(Relaxed) <= 0
    }

    pub fn mend(&self) {
        self.allowance.store(i64::MAX, Relaxed);
    }
}

impl Lan {
    /// Says that the test is skipped if namespaces cannot be made here.
    pub fn new(hosts: usize, links: Links) -> Option<Self> {
        let hosts = (0..hosts).map(|index| thread::spawn(move || Host::new(index, links)).join().unwrap());
        let hosts = hosts.collect::<io::Result<Vec<_>>>();
        let hosts = hosts.map_err(|error| crate::skip(format!("it needs root and iproute2: {error}")));
        let hosts = Arc::new(hosts.ok()?);
        for from in 0..hosts.len() {
            let hosts = hosts.clone();
            thread::spawn(move || switch(&hosts, from, links));
        }
        Some(Self(hosts))
    }
}

impl std::ops::Deref for Lan {
    type Target = [Host];

    fn deref(&self) -> &[Host] {
        &self.0
    }
}

impl Drop for Lan {
    fn drop(&mut self) {
        // This ends the switch's reads.
        self.iter().for_each(|host| drop(host.run(|| shell("ip link delete eth0"))));
    }
}

/// Carries what one host sends.
fn switch(hosts: &[Host], from: usize, links: Links) {
    let deliver = |frame: &[u8]| {
        let (to_all, to) = (frame[HEADER_BYTES] & 1 == 1, usize::from(frame[HEADER_BYTES + 5]));
        for (index, host) in hosts.iter().enumerate() {
            if index != from
                && (to_all || index == to)
                && host.allowance.fetch_sub(frame.len() as i64, Relaxed) > 0
            {
                (&host.cable).write_all(frame).ok();
            }
        }
    };
    let (queue, delayed) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(|| {
            for (due, frame) in delayed {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                deliver(&frame);
            }
        });
        let (mut buffer, mut rng) = (vec![0; 1 << 17], fastrand::Rng::with_seed(from as u64));
        while let Ok(length) = (&hosts[from].cable).read(&mut buffer) {
            if hosts[from].is_cut() || rng.f64() < links.loss {
                continue;
            }
            match links.delay {
                Duration::ZERO => deliver(&buffer[..length]),
                delay => queue.send((Instant::now() + delay, buffer[..length].into())).unwrap(),
            }
        }
        drop(queue);
    });
}
