//! A shutdown that refuses new requests and lets the open answers finish.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;

use crate::{Answer, Error, Update};

/// An answer's updates. The last has an `end` or is an error.
pub type Updates = BoxStream<'static, Result<Update, Error>>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Serving,
    Draining,
    Stopped,
}

#[derive(Clone, Default)]
pub struct Drain {
    phase: watch::Sender<Phase>,
    /// Each open answer holds a receiver.
    answers: watch::Sender<()>,
}

impl Drain {
    pub fn check(&self) -> Result<(), Error> {
        (*self.phase.borrow() == Phase::Serving).ok_or(Error::ShuttingDown)
    }

    pub fn watch(&self) -> watch::Receiver<Phase> {
        self.phase.subscribe()
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut phase = self.watch();
        async move { drop(phase.wait_for(|&phase| phase == Phase::Stopped).await) }
    }

    pub async fn admit(&self, queue: impl Future<Output = Result<Answer, Error>>) -> Result<Updates, Error> {
        let open = self.answers.subscribe();
        self.check()?;
        let updates = stream::unfold(Some((queue.await?, Box::pin(self.stopped()), open)), |state| async {
            let (mut answer, mut stopped, open) = state?;
            let update = tokio::select! {
                biased;
                update = answer.next() => update?,
                () = &mut stopped => Err(Error::ShuttingDown),
            };
            let more = matches!(update, Ok(Update { end: None, .. }));
            Some((update, more.then_some((answer, stopped, open))))
        });
        Ok(updates.boxed())
    }

    /// Waits for the open answers, but not past `patience` or `hurry`. Those that are left end with an error.
    pub async fn run(&self, patience: Duration, hurry: impl Future<Output = ()>) {
        self.phase.send_replace(Phase::Draining);
        if let open @ 1.. = self.answers.receiver_count() {
            tracing::info!(open, "waiting up to {patience:?} for answers; another signal ends them now");
        }
        tokio::select! {
            () = self.answers.closed() => (),
            () = tokio::time::sleep(patience) => (),
            () = hurry => (),
        }
        self.phase.send_replace(Phase::Stopped);
    }
}
