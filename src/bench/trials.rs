//! What `tandem bench` times.

use std::time::Instant;

use anyhow::{Result, ensure};
use tandem_coordinator::{Coordinator, Generation, Request};
use tandem_step::Sampling;

/// What the next turn of a conversation adds to it.
pub const TURN_TOKENS: usize = 200;

pub struct Trials {
    pub coordinator: Coordinator,
    pub vocab: u32,
    pub streams: usize,
    pub rng: fastrand::Rng,
}

/// A prompt that is read while other streams decode.
pub struct Crowded {
    pub prefill_tok_s: f64,
    /// Seconds between the other streams' tokens meanwhile.
    pub gaps: Vec<f64>,
    /// Seconds to the first token of the conversation's next turn.
    pub next_turn: f64,
}

/// Waits for `most` tokens, or for the end of the answer, and returns how many came.
async fn take(generation: &mut Generation, most: usize) -> Result<usize> {
    for taken in 0..most {
        if generation.recv().await.transpose()?.is_none() {
            return Ok(taken);
        }
    }
    Ok(most)
}

fn fresh(prompt: &[u32], max_tokens: Option<usize>) -> Request {
    Request::new(prompt.to_vec(), max_tokens, Sampling::GREEDY)
}

/// A request that a later one will start from.
fn turn(prompt: &[u32], max_tokens: Option<usize>) -> Request {
    Request { boundaries: vec![prompt.len()], ..fresh(prompt, max_tokens) }
}

impl Trials {
    /// Each is new, so that the prefix cache has none of it.
    pub fn prompts(&mut self, count: usize, tokens: usize) -> Vec<Vec<u32>> {
        (0..count).map(|_| (0..tokens).map(|_| self.rng.u32(..self.vocab)).collect()).collect()
    }

    /// Returns when every request has its first token, and the seconds that took.
    async fn start(&self, requests: impl IntoIterator<Item = Request>) -> Result<(Vec<Generation>, f64)> {
        let (requests, start, mut generations) = (Vec::from_iter(requests), Instant::now(), Vec::new());
        for request in requests {
            generations.push(self.coordinator.generate(request).await?);
        }
        for generation in &mut generations {
            take(generation, 1).await?;
        }
        Ok((generations, start.elapsed().as_secs_f64()))
    }

    pub async fn prefill(&mut self, tokens: usize) -> Result<f64> {
        let prompts = self.prompts(self.streams, tokens);
        let (_, seconds) = self.start(prompts.iter().map(|prompt| fresh(prompt, Some(1)))).await?;
        Ok((self.streams * tokens) as f64 / seconds)
    }

    /// Puts prompts in the prefix cache.
    pub async fn read(&self, prompts: &[Vec<u32>]) -> Result<()> {
        self.start(prompts.iter().map(|prompt| turn(prompt, Some(1)))).await.map(drop)
    }

    /// Times only tokens that come after all streams have read their prompts. On a busy host, a fast
    /// model may have run some or all of the way to the end of the context by then.
    pub async fn decode(&self, prompts: &[Vec<u32>], tokens: usize) -> Result<f64> {
        loop {
            let (mut generations, _) = self.start(prompts.iter().map(|prompt| turn(prompt, None))).await?;
            for generation in &mut generations {
                while let Ok(early) = generation.try_recv() {
                    early?;
                }
            }
            let (start, mut timed) = (Instant::now(), 0);
            for generation in &mut generations {
                timed += take(generation, tokens).await?;
            }
            if timed > 0 {
                return Ok(timed as f64 / start.elapsed().as_secs_f64());
            }
        }
    }

    pub async fn crowded(&mut self, tokens: usize, others: usize) -> Result<Crowded> {
        let (conversation, openings) =
            (self.prompts(1, tokens + TURN_TOKENS).remove(0), self.prompts(others, 1));
        let (streams, _) = self.start(openings.iter().map(|prompt| fresh(prompt, None))).await?;
        let (finished, _) = tokio::sync::watch::channel(false);
        let listen = |mut stream: Generation| {
            let mut finished = finished.subscribe();
            tokio::spawn(async move {
                let mut times = vec![Instant::now()];
                loop {
                    tokio::select! {
                        Some(event) = stream.recv() => times.push(event.map(|_| Instant::now())?),
                        _ = finished.changed() => return anyhow::Ok(times),
                    }
                }
            })
        };
        let listeners: Vec<_> = streams.into_iter().map(listen).collect();
        let (_, reading) = self.start([turn(&conversation[..tokens], Some(1))]).await?;
        let (_, next_turn) = self.start([turn(&conversation, Some(1))]).await?;
        finished.send_replace(true);
        let mut gaps = Vec::new();
        for listener in listeners {
            gaps.extend(listener.await??.array_windows().map(|[last, next]| (*next - *last).as_secs_f64()));
        }
        ensure!(!gaps.is_empty(), "the other streams had no token meanwhile; raise --prompt");
        Ok(Crowded { prefill_tok_s: tokens as f64 / reading, gaps, next_turn })
    }
}
