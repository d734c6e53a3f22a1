//! Measures the way from another node to this one.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

use crate::node::Purpose;
use crate::quic::{NETWORK, Wire};
use crate::{LinkError, Node};

const PINGS: usize = 9;
/// The flood ends at the first of these. Only its second half counts, as the first opens the window.
const FLOOD_BYTES: usize = 24 << 20;
const FLOOD_TIME: Duration = Duration::from_millis(200);
static ZEROS: [u8; 1 << 16] = [0; _];

#[derive(Clone, Copy, Debug)]
pub struct LinkSpeed {
    /// One way.
    pub latency: Duration,
    /// Bytes a second.
    pub bandwidth: f64,
}

impl Node {
    pub async fn measure(&self, address: SocketAddr) -> Result<LinkSpeed, LinkError> {
        let node = self.clone();
        let measure = async move {
            let mut wire = node.dial(address, Purpose::Gauge).await?;
            take_readings(&mut wire).await.map_err(LinkError::broken)
        };
        NETWORK.spawn(measure).await.map_err(LinkError::broken)?
    }
}

async fn take_readings(wire: &mut Wire) -> std::io::Result<LinkSpeed> {
    let mut trips = Vec::new();
    for _ in 0..PINGS {
        let start = Instant::now();
        wire.send.write_u8(0).await?;
        wire.receive.read_u8().await?;
        trips.push(start.elapsed());
    }
    trips.sort();
    let (start, mut bytes, mut half) = (Instant::now(), 0, None);
    // Out of order, so that one lost packet does not hold back the count of those behind it.
    while let Some(chunk) = wire.receive.read_chunk(usize::MAX, false).await? {
        bytes += chunk.bytes.len();
        let (now, done) = (Instant::now(), start.elapsed().div_duration_f64(FLOOD_TIME));
        let done = done.max(bytes as f64 / FLOOD_BYTES as f64);
        match half {
            None if done >= 0.5 => half = Some((now, bytes)),
            Some((then, before)) if done >= 1.0 && bytes - before >= ZEROS.len() => {
                let bandwidth = (bytes - before) as f64 / (now - then).as_secs_f64();
                return Ok(LinkSpeed { latency: trips[PINGS / 2] / 2, bandwidth });
            }
            _ => (),
        }
    }
    Err(std::io::ErrorKind::UnexpectedEof.into())
}

/// Ends with an error when the other node has seen enough.
pub(crate) async fn answer(mut wire: Wire) -> std::io::Result<()> {
    // Workers that join together would each see a share of this host's link.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let serve = async {
        for _ in 0..PINGS {
            let ping = wire.receive.read_u8().await?;
            wire.send.write_u8(ping).await?;
        }
        loop {
            wire.send.write_chunk(Bytes::from_static(&ZEROS)).await?;
        }
    };
    tokio::time::timeout(50 * FLOOD_TIME, serve).await?
}

#[cfg(test)]
mod tests {
    use crate::Token;
    use crate::node::on_loopback;

    #[tokio::test]
    async fn only_a_member_can_be_measured() {
        let token = Token::generate().unwrap();
        let ((node, _), (_, address)) = (on_loopback(&token, false), on_loopback(&token, false));
        let speed = node.measure(address).await.unwrap();
        assert!(!speed.latency.is_zero() && speed.bandwidth.is_normal(), "{speed:?}");
        assert!(on_loopback(&Token::generate().unwrap(), false).0.measure(address).await.is_err());
    }
}
