//! Random clusters, requests and faults. A seed repeats its run exactly.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tandem_proto::cluster::failure::Site;
use tandem_step::{Fault, Limits, PAGE_TOKENS, Phase};

use super::client::Wish;
use super::toy::{BadKernel, FIRST_ANSWER_TOKEN, POISON, Toy};
use super::world::{Setup, World};
use crate::machine::Input;
use crate::{RequestError, Settings, Split, State};

fn setup(rng: &mut Rng) -> Setup {
    let workers = if rng.usize(..8) == 0 { rng.usize(5..=64) } else { rng.usize(1..=4) };
    let (recurrent, pages) = (rng.bool(), rng.usize(2..6) * rng.usize(2..6));
    let split = if rng.bool() { Split::Auto } else { Split::Layers };
    let snapshots = if recurrent { rng.usize(..10) } else { 0 };
    Setup {
        toy: Toy { recurrent, rounds: rng.bool() },
        settings: Settings { split, speculate: rng.usize(..4) > 0, ..Settings::default() },
        limits: Limits { rows: rng.usize(16..200), pages, slots: rng.usize(1..24), snapshots },
        workers,
        needed: rng.usize(1..=workers).min(rng.usize(1..=workers)),
        shrinks: rng.usize(..4) == 0,
        head: rng.bool(),
        ranks: rng.usize(1..=2),
        step: 0.002 + 0.03 * rng.f64(),
        row: 0.002 * rng.f64(),
        latency: Duration::from_micros(rng.u64(..2000)),
    }
}

/// Most prompts start as an earlier one does. Where phases round alike, that may include its answer.
fn wish(world: &World, rng: &mut Rng) -> Wish {
    let earlier = rng.choice(Vec::from_iter(world.clients.values())).filter(|_| rng.usize(..4) > 0);
    let mut prompt = earlier.map_or(Vec::new(), |client| {
        let text = if world.setup.toy.rounds { &client.wish.prompt } else { &client.tokens };
        text[..text.len().min(rng.usize(..2 * text.len()))].to_vec()
    });
    let shared = prompt.len();
    let added = if shared > 0 && rng.usize(..4) == 0 { 0 } else { rng.usize(1..150) };
    prompt.extend((0..added).map(|_| rng.u32(POISON + 1..FIRST_ANSWER_TOKEN)));
    prompt.extend((rng.usize(..40) == 0).then_some(POISON));
    prompt.truncate(world.setup.limits.pages.min(8) * PAGE_TOKENS - 1);
    let scored = prompt.len() > 1 && rng.usize(..10) == 0;
    let longest = if rng.usize(..4) == 0 { 400 } else { 60 };
    Wish {
        boundaries: vec![shared.min(prompt.len()), prompt.len()],
        prompt,
        max_tokens: rng.usize(usize::from(!scored)..longest),
        surprise: [0.0, 0.1, 1.0][rng.usize(..3)],
        seed: rng.u64(..3),
        stop: (rng.usize(..4) == 0).then_some(77),
        guided: rng.usize(..6) == 0,
        scored,
    }
}

fn harm(world: &mut World, rng: &mut Rng) {
    let seat = rng.usize(..world.seats.len());
    let (member, ready, deceived) = (world.seats[seat], world.status().state == State::Ready, world.deceived);
    let Some(device) = world.device(seat) else { return };
    let site = || "blk.5.ffn".to_owned();
    match rng.usize(..24) {
        0..8 => (0..rng.usize(1..6)).for_each(|_| device.flip(rng)),
        8..10 => device.passing = Some(Fault::Activations),
        10 => device.passing = Some(Fault::Sum(site())),
        11..13 => device.passing = Some(Fault::NotFinite(site())),
        13 => device.lasting = Some(Fault::Weights(site())),
        14..16 if ready && !deceived => {
            let phase = if rng.bool() { Phase::Prefill } else { Phase::Decode };
            device.bad_kernel = Some(BadKernel { phase, steps: 0, audit_after: rng.u64(..20) });
            world.deceived = true;
        }
        16 => world.report_failure(member, Site::Device, "the device has failed"),
        17 => world.give(Input::Unlinked { first: rng.bool(), cause: "a frame was refused".into() }),
        18 if rng.bool() => world.workers.get_mut(&member).expect("it has a device").silent = true,
        19 if rng.bool() => {
            device.lasting = Some(Fault::Cache(site()));
            world.workers.get_mut(&member).expect("it has a device").defect = Some(Fault::Cache(site()));
        }
        _ => {
            world.kill(
                member,
                Duration::from_millis(if rng.bool() { rng.u64(..50) } else { rng.u64(..3000) }),
            );
            if let Some(&neighbour) = world.seats.get(seat + 1).filter(|_| rng.bool()) {
                world.report_failure(neighbour, Site::Link, "the link broke");
            }
        }
    }
}

fn run(seed: u64) -> World {
    let rng = &mut Rng::with_seed(seed);
    let mut world = World::new(setup(rng));
    for _ in 0..60 {
        match rng.usize(..20) {
            0..10 => match world.submit(wish(&world, rng)) {
                Ok(_) | Err(RequestError::TooLong { .. }) => (),
                Err(error) => assert_ne!(world.status().state, State::Ready, "{error}"),
            },
            10 => rng
                .choice(Vec::from_iter(world.clients.keys().copied()))
                .into_iter()
                .for_each(|id| world.cancel(id)),
            11..15 => harm(&mut world, rng),
            _ if world.workers.len() < world.setup.workers => world.join(),
            _ => (),
        }
        let stuck = world.status().state != State::Ready && rng.usize(..6) == 0;
        world.run_for(Duration::from_millis(rng.u64(..if stuck { 50_000 } else { 300 })));
    }
    world.finish();

    // Once enough sound workers are there, it must serve again.
    for (member, _) in
        Vec::from_iter(world.workers.extract_if(.., |_, worker| worker.silent || worker.defect.is_some()))
    {
        world.kill(member, Duration::ZERO);
    }
    (0..world.setup.needed).for_each(|_| world.join());
    world.run_for(Duration::from_secs(15));
    world.run_until(|world| world.status().state == State::Ready);
    world.submit(Wish { prompt: vec![2; 70], max_tokens: 5, ..Wish::default() }).unwrap();
    world.finish();
    world
}

/// Prints what the runs covered, which must be a little of everything.
fn check(seeds: Range<u64>) {
    let mut counts = BTreeMap::<String, u64>::new();
    for seed in seeds {
        let world = std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
        let mut count = |what: &str, more: u64| *counts.entry(what.into()).or_default() += more;
        world.incidents.iter().for_each(|(_, incident)| count(&incident.kind, 1));
        for client in world.clients.values() {
            count(if client.end == Some(Ok(())) { "answers" } else { "errors" }, 1);
        }
        let totals = world.status().totals;
        count("tokens", totals.generated_tokens);
        count("cached tokens", totals.cached_tokens);
        count("right guesses", totals.accepted_tokens);
        count("wrong guesses", totals.guessed_tokens - totals.accepted_tokens);
        count("preemptions", totals.preemptions);
    }
    println!("{counts:#?}");
    assert!(counts.len() == 18 && counts.values().all(|&count| count > 0));
}

#[test]
fn a_hundred_fault_schedules() {
    check(0..100);
}

#[test]
#[ignore = "takes a minute or two"]
fn a_thousand_fault_schedules() {
    check(100..1100);
}
