//! One-way links between stages. A frame goes through a channel within a process, through shared memory within a
//! host, and over one QUIC stream between hosts; sender and receiver cannot tell which.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::node::Purpose;
use crate::pipe::Pipe;
use crate::quic::{NETWORK, Wire};
use crate::ring::Ring;
use crate::watch::Watched;
use crate::{Frame, LinkError, Node, frame};

/// Where frames for one stage of one plan go. The coordinator is the stage after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mailbox {
    pub plan: u64,
    pub stage: u32,
}

/// A frame, and the mailbox that its sender meant it for.
type Letter = (Mailbox, Frame);

#[derive(Default)]
pub(crate) struct Mailboxes(Mutex<HashMap<Mailbox, mpsc::UnboundedSender<Result<Letter, LinkError>>>>);

impl Mailboxes {
    /// A frame for a mailbox that is gone belongs to an old plan, and is dropped.
    fn deliver(&self, mailbox: Mailbox, delivery: Result<Letter, LinkError>) -> bool {
        self.0.lock().unwrap().get(&mailbox).is_some_and(|sender| sender.send(delivery).is_ok())
    }

    pub async fn receive(&self, mailbox: Mailbox, ring: Option<Ring>, wire: Wire) -> Result<(), LinkError> {
        let mut stream: Box<dyn AsyncRead + Send + Unpin> = match ring {
            Some(ring) => Box::new(Pipe::new(ring).map_err(LinkError::broken)?),
            None => Box::new(wire.receive),
        };
        let read = async {
            loop {
                let ((to, frame), rows) = frame::read::<Letter, f32>(&mut stream).await?;
                if !self.deliver(mailbox, Ok((to, Frame { rows, ..frame }))) {
                    return Ok(());
                }
            }
        };
        if let Err(error) = while_alive(&wire.connection, read).await {
            self.deliver(mailbox, Err(error));
        }
        Ok(())
    }
}

/// Beside a ring, the connection is still what shows that the other process has frozen.
async fn while_alive(
    connection: &quinn::Connection,
    work: impl Future<Output = Result<(), LinkError>>,
) -> Result<(), LinkError> {
    tokio::select! {
        biased;
        done = work => done,
        error = connection.closed() => Err(LinkError::broken(error)),
    }
}

impl Node {
    pub fn inbox(&self, mailbox: Mailbox) -> Inbox {
        let (sender, letters) = mpsc::unbounded_channel();
        self.mailboxes.0.lock().unwrap().insert(mailbox, sender);
        Inbox { letters: Watched::new(letters), next: 0, mailbox, mailboxes: self.mailboxes.clone() }
    }

    /// Makes the mailbox's reader see [`LinkError::Closed`] after the frames that it has.
    pub fn close_inbox(&self, mailbox: Mailbox) {
        self.mailboxes.deliver(mailbox, Err(LinkError::Closed));
    }

    /// A link to a mailbox at `address`, or in this process. The future carries the frames, and ends only
    /// if the link fails.
    pub fn link(
        &self,
        address: Option<SocketAddr>,
        mailbox: Mailbox,
    ) -> (Outlet, impl Future<Output = LinkError> + use<>) {
        let (sender, letters) = mpsc::unbounded_channel();
        let (node, address) = (self.clone(), self.elsewhere(address));
        let route =
            if address.is_some() { Route::Away(sender) } else { Route::Local(self.mailboxes.clone()) };
        let carry = async move {
            // Unlike a lone task, a set of them ends when it is dropped.
            let mut task = JoinSet::new();
            if let Some(address) = address {
                task.spawn_on(node.send(address, mailbox, Watched::new(letters)), NETWORK.handle());
            }
            match task.join_next().await {
                Some(Ok(Err(error))) => error,
                Some(Err(panic)) => LinkError::broken(panic),
                Some(Ok(Ok(()))) | None => std::future::pending().await,
            }
        };
        (Outlet { mailbox, route }, carry)
    }

    async fn send(
        self,
        address: SocketAddr,
        mailbox: Mailbox,
        mut letters: Watched<Letter>,
    ) -> Result<(), LinkError> {
        let (wire, ring) = self.dial_near(address, |offer| Purpose::Link(mailbox, offer)).await?;
        let mut stream: Box<dyn AsyncWrite + Send + Unpin> = match ring {
            Some(ring) => Box::new(Pipe::new(ring).map_err(LinkError::broken)?),
            None => Box::new(wire.send),
        };
        let write = async {
            while let Some(letter) = letters.receive().await {
                letters.note(&letter.1);
                frame::write(&mut stream, &letter, &letter.1.rows).await?;
            }
            Ok(())
        };
        while_alive(&wire.connection, write).await
    }
}

enum Route {
    Local(Arc<Mailboxes>),
    Away(mpsc::UnboundedSender<Letter>),
}

/// The sending end of a link. The scheduler bounds the steps in flight, so sending never waits.
pub struct Outlet {
    mailbox: Mailbox,
    route: Route,
}

impl Outlet {
    /// A failure is reported by the link's future, not here.
    pub fn send(&self, frame: Frame) {
        let letter = (self.mailbox, frame);
        match &self.route {
            Route::Local(mailboxes) => drop(mailboxes.deliver(self.mailbox, Ok(letter))),
            Route::Away(sender) => drop(sender.send(letter)),
        }
    }
}

/// The receiving end of a link. It refuses a frame of another plan or stage, and one that is not the next in order.
pub struct Inbox {
    letters: Watched<Result<Letter, LinkError>>,
    next: u64,
    mailbox: Mailbox,
    mailboxes: Arc<Mailboxes>,
}

impl Inbox {
    pub async fn receive(&mut self) -> Result<Frame, LinkError> {
        let letter = self.letters.receive().await.ok_or(LinkError::Closed)??;
        self.open(letter)
    }

    pub fn blocking_receive(&mut self) -> Result<Frame, LinkError> {
        let letter = self.letters.blocking_receive().ok_or(LinkError::Closed)??;
        self.open(letter)
    }

    pub fn is_empty(&self) -> bool {
        self.letters.queue.is_empty()
    }

    fn open(&mut self, (to, frame): Letter) -> Result<Frame, LinkError> {
        let (Mailbox { plan, stage }, due) = (self.mailbox, self.next);
        let refusal = if to.plan != plan {
            format!("a step of plan {:x} came to plan {plan:x}", to.plan)
        } else if to.stage != stage {
            format!("a step for stage {} came to stage {stage}", to.stage)
        } else if frame.number != due {
            format!("step {} came where step {due} was due", frame.number)
        } else {
            self.next += 1;
            self.letters.note(&frame);
            return Ok(frame);
        };
        Err(LinkError::BadFrame(refusal))
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.mailboxes.0.lock().unwrap().remove(&self.mailbox);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::on_loopback;
    use crate::{Cargo, Token};

    const MAILBOX: Mailbox = Mailbox { plan: 1, stage: 0 };

    fn frame(number: u64) -> Frame {
        Frame {
            number,
            cargo: Cargo::Sampled(Vec::new(), Default::default()),
            rows: (0..150_000).map(|value| value as f32).collect(),
            rows_sum: 0,
            urgent: number == 1,
        }
    }

    #[tokio::test]
    async fn a_stale_repeated_skipped_or_misrouted_frame_is_refused() {
        let token = Token::generate().unwrap();
        let [other, near, far] = [false, false, true].map(|far| on_loopback(&token, far));
        let strays = [
            (MAILBOX, 1, "step 1 came where step 2 was due"),
            (MAILBOX, 3, "step 3 came where step 2 was due"),
            (Mailbox { plan: 0, ..MAILBOX }, 2, "a step of plan 0 came to plan 1"),
            (Mailbox { stage: 1, ..MAILBOX }, 2, "a step for stage 1 came to stage 0"),
        ];
        for ((sender, _), &(ref receiver, address)) in [(&near, &near), (&other, &near), (&other, &far)] {
            for (to, number, refusal) in strays {
                let mut inbox = receiver.inbox(MAILBOX);
                let (outlet, carry) = sender.link(Some(address), MAILBOX);
                let carry = tokio::spawn(carry);
                [0, 1].into_iter().for_each(|number| outlet.send(frame(number)));
                match &outlet.route {
                    Route::Local(mailboxes) => assert!(mailboxes.deliver(MAILBOX, Ok((to, frame(number))))),
                    Route::Away(sender) => sender.send((to, frame(number))).unwrap(),
                }
                assert!(inbox.receive().await.unwrap() == frame(0));
                assert!(inbox.receive().await.unwrap() == frame(1));
                let error = inbox.receive().await.unwrap_err().to_string();
                assert!(error.contains(refusal), "{error}");
                drop(inbox);
                // The link's end must not reach the next inbox.
                std::mem::forget((outlet, carry));
            }
        }
    }

    #[tokio::test]
    async fn a_malformed_or_oversized_frame_fails_the_link() {
        let token = Token::generate().unwrap();
        let ((sender, _), (receiver, address)) = (on_loopback(&token, false), on_loopback(&token, true));
        let mut misshapen = Vec::new();
        frame::write_head(&mut misshapen, &u8::MAX).await.unwrap();
        for (bytes, refusal) in
            [(vec![255; 16], "too many"), (vec![0; 16], "checksum"), (misshapen, "malformed")]
        {
            let mut inbox = receiver.inbox(MAILBOX);
            let mut wire = sender.dial(address, Purpose::Link(MAILBOX, None)).await.unwrap();
            wire.send.write_all(&bytes).await.unwrap();
            let error = inbox.receive().await.unwrap_err().to_string();
            assert!(error.contains(refusal), "{error}");
        }
    }

    #[tokio::test]
    async fn another_token_cannot_send() {
        let [(sender, _), (receiver, address)] =
            [(); 2].map(|()| on_loopback(&Token::generate().unwrap(), false));
        let inbox = receiver.inbox(MAILBOX);
        let (outlet, carry) = sender.link(Some(address), MAILBOX);
        outlet.send(frame(0));
        assert!(carry.await.to_string().contains("certificate"));
        assert!(inbox.is_empty());
    }
}
