//! Seeded runs of the scheduler against a toy model whose every token depends on all the pages behind it.

use std::collections::HashMap;

use super::*;

const VOCAB: usize = 97;
const STOP: u32 = 0;

/// A row's cache entry depends on its phase, as its bits do on a device.
fn entry(token: u32, phase: Phase) -> u64 {
    u64::from(token) * 2 + u64::from(phase == Phase::Decode)
}

fn draw(entries: impl Iterator<Item = u64>) -> u32 {
    (entries.fold(7u64, |hash, entry| (hash ^ entry).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23))
        % VOCAB as u64) as u32
}

fn expected(request: &Request, context: usize) -> Vec<u32> {
    let mut entries: Vec<u64> = request.prompt.iter().map(|&token| entry(token, Phase::Prefill)).collect();
    let mut answer = Vec::new();
    while entries.len() < context && Some(answer.len()) != request.max_tokens && answer.last() != Some(&STOP)
    {
        answer.push(draw(entries.iter().copied()));
        entries.push(entry(answer[answer.len() - 1], Phase::Decode));
    }
    answer
}

#[derive(Default)]
struct Toy {
    cache: HashMap<(u32, usize), u64>,
    tables: [Vec<u32>; SLOTS],
    last: [u32; SLOTS],
}

impl Toy {
    fn run(&mut self, step: &Step) -> Vec<Sampled> {
        let mut sampled = Vec::new();
        for Sequence { slot, start, tokens, new_pages, draws, .. } in &step.sequences {
            let (slot, start) = (*slot as usize, *start as usize);
            self.tables[slot].truncate(start.div_ceil(PAGE_TOKENS));
            self.tables[slot].extend(new_pages);
            let place = |position: usize| (self.tables[slot][position / PAGE_TOKENS], position % PAGE_TOKENS);
            for (position, &token) in (start..).zip(tokens) {
                self.cache.insert(
                    place(position),
                    entry(if token == LAST_SAMPLED { self.last[slot] } else { token }, step.phase),
                );
            }
            if !draws.is_empty() {
                self.last[slot] =
                    draw((0..start + tokens.len()).map(|position| self.cache[&place(position)]));
                sampled.push(Sampled { token: self.last[slot], logprobs: None });
            }
        }
        sampled
    }
}

fn request(prompt: Vec<u32>, max_tokens: Option<usize>) -> Request {
    Request { stop_tokens: vec![STOP], ..Request::new(prompt, max_tokens, Sampling::GREEDY) }
}

#[test]
fn answers_do_not_depend_on_crowding_evictions_or_stages() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limits =
            Limits { rows: rng.usize(DECODE_ROWS..100), pages: rng.usize(1..24), slots: SLOTS, snapshots: 0 };
        let context = limits.pages * PAGE_TOKENS - rng.usize(..9);
        let mut scheduler = Scheduler::new(limits, context, VOCAB, rng.usize(1..4));
        let (mut toy, mut pipeline, mut open) = (Toy::default(), VecDeque::new(), HashMap::new());
        for tick in 0.. {
            assert!(tick < 100_000, "seed {seed} hangs");
            if tick < 200 && rng.usize(..5) == 0 {
                let prompt = (0..rng.usize(1..context.min(150))).map(|_| rng.u32(..VOCAB as u32)).collect();
                let request = request(prompt, rng.bool().then(|| rng.usize(1..90)));
                open.insert(
                    scheduler.submit(self::request(request.prompt.clone(), request.max_tokens)).unwrap(),
                    (expected(&request, context), Vec::new()),
                );
            }
            if let Some(&id) = open.keys().max().filter(|_| rng.usize(..90) == 0) {
                open.remove(&id);
                scheduler.cancel(id);
            }
            while let Some(step) = scheduler.next_step() {
                assert!(step.rows() <= if step.phase == Phase::Prefill { limits.rows } else { DECODE_ROWS });
                let aligned =
                    |sequence: &Sequence| (sequence.start as usize).is_multiple_of(PREFILL_ALIGNMENT);
                assert!(step.phase == Phase::Decode || step.sequences.iter().all(aligned));
                pipeline.push_back(step);
            }
            let Some(step) = pipeline.pop_front() else {
                if tick >= 200 {
                    break;
                }
                continue;
            };
            for (id, event) in scheduler.complete(toy.run(&step)).unwrap() {
                open.get_mut(&id).unwrap().1.push(event.sampled.token);
                if event.finish.is_some() {
                    let (expected, found) = open.remove(&id).unwrap();
                    assert_eq!(found, expected, "seed {seed}");
                }
            }
        }
        assert!(open.is_empty(), "seed {seed} left a request unanswered");
        assert_eq!(scheduler.load(), Load { pages: limits.pages, ..Load::default() }, "seed {seed}");
    }
}

#[test]
fn bad_requests_are_refused_with_the_cause() {
    let mut scheduler =
        Scheduler::new(Limits { rows: 16, pages: 1, slots: SLOTS, snapshots: 0 }, 50, VOCAB, 1);
    let mut refusal = |request| scheduler.submit(request).unwrap_err().to_string();
    assert!(refusal(request(vec![1; 50], None)).contains("has 50 tokens, but the context holds 50"));
    assert!(refusal(request(Vec::new(), None)).contains("empty"));
    assert!(refusal(request(vec![97], None)).contains("token 97"));
    let sampling = Sampling { temperature: f32::NAN, ..Sampling::GREEDY };
    assert!(refusal(Request { sampling, ..request(vec![1], None) }).contains("temperature"));
    let results: Vec<_> = (0..=MAX_QUEUED).map(|_| scheduler.submit(request(vec![1], None))).collect();
    assert_eq!(results[MAX_QUEUED - 1..], [Ok(MAX_QUEUED as u64), Err(RequestError::Busy(MAX_QUEUED))]);
}
