//! Waits that poll. Waking a thread whose core has gone idle takes longer than several layers do on a fast card.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;

use crate::Frame;

/// How long a link polls for the frame that follows an urgent one.
pub const URGENCY: Duration = Duration::from_millis(20);

/// A queue of frames, whose reader stays awake for a while after each urgent one.
pub(crate) struct Watched<T> {
    pub queue: UnboundedReceiver<T>,
    until: Option<Instant>,
}

impl<T> Watched<T> {
    pub fn new(queue: UnboundedReceiver<T>) -> Self {
        Self { queue, until: None }
    }

    pub fn note(&mut self, frame: &Frame) {
        self.until = frame.urgent.then(|| Instant::now() + URGENCY);
    }

    fn polls(&self) -> bool {
        let polls = self.queue.is_empty() && self.until.is_some_and(|until| Instant::now() < until);
        if polls {
            // The thread that brings the frame may be waiting for this core.
            std::thread::yield_now();
        }
        polls
    }

    /// While it polls, its thread also looks at the sockets of the runtime's other tasks.
    pub async fn receive(&mut self) -> Option<T> {
        while self.polls() {
            tokio::task::yield_now().await;
        }
        self.queue.recv().await
    }

    pub fn blocking_receive(&mut self) -> Option<T> {
        while self.polls() {}
        self.queue.blocking_recv()
    }
}
