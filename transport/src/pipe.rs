//! A ring as an asynchronous stream of bytes, which carries a link's frames within a host.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::bell::Awaited;
use crate::ring::Ring;

pub(crate) struct Pipe {
    ring: Ring,
    bell: Awaited,
    gone: bool,
}

impl Pipe {
    pub fn new(ring: Ring) -> io::Result<Self> {
        let bell = ring.bell.awaited()?;
        Ok(Self { ring, bell, gone: false })
    }

    /// Waits until `attempt` moves some bytes, and returns their number.
    fn poll_move(
        &mut self,
        context: &mut Context,
        mut attempt: impl FnMut(&mut Ring) -> usize,
    ) -> Poll<io::Result<usize>> {
        let mut asked = false;
        loop {
            match attempt(&mut self.ring) {
                0 if self.gone => return Poll::Ready(Err(io::Error::other("the other end has gone"))),
                0 if asked => {
                    let mut rings = [0; 64];
                    let mut rings = ReadBuf::new(&mut rings);
                    let heard = ready!(Pin::new(&mut self.bell).poll_read(context, &mut rings));
                    self.gone = heard.is_err() || rings.filled().is_empty();
                }
                0 => self.ring.ask_for_bell(),
                count => return Poll::Ready(Ok(count)),
            }
            asked = !asked;
        }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let moved = self.get_mut().poll_move(context, |ring| ring.pull(buffer.initialize_unfilled()));
        moved.map_ok(|count| buffer.advance(count))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll_move(context, |ring| ring.push(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
