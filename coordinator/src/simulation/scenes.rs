//! What the coordinator does in particular situations, timed by the virtual clock.

use std::time::Duration;

use tandem_proto::cluster::failure::Site;
use tandem_step::{Fault, Limits, Phase};

use super::client::{Client, Wish};
use super::toy::{BadKernel, FIRST_ANSWER_TOKEN, POISON, Toy};
use super::world::{LAYERS, Setup, World};
use crate::scheduler::MAX_QUEUED;
use crate::{RequestError, Settings, Split, State};

/// A step takes 10 ms, and a prompt row 0.2 ms more.
fn setup(workers: usize) -> Setup {
    Setup {
        toy: Toy { recurrent: false, rounds: true },
        settings: Settings { split: Split::Layers, ..Settings::default() },
        limits: Limits { rows: 2048, pages: 600, slots: 16, snapshots: 0 },
        workers,
        needed: 1,
        shrinks: false,
        ranks: 1,
        head: false,
        step: 0.01,
        row: 0.0002,
        latency: Duration::from_micros(50),
    }
}

fn hybrid() -> Setup {
    let dense = setup(2);
    Setup {
        toy: Toy { recurrent: true, rounds: false },
        limits: Limits { snapshots: 8, ..dense.limits },
        ..dense
    }
}

fn wish(seed: u64, prompt: usize, max_tokens: usize) -> Wish {
    let mut rng = fastrand::Rng::with_seed(seed);
    let prompt = (0..prompt).map(|_| rng.u32(POISON + 1..FIRST_ANSWER_TOKEN)).collect();
    Wish { prompt, max_tokens, surprise: 1.0, ..Wish::default() }
}

fn answer(world: &mut World, wish: Wish) -> &Client {
    let id = world.submit(wish).unwrap();
    world.finish();
    assert_eq!(world.clients[&id].end, Some(Ok(())));
    &world.clients[&id]
}

fn seconds(setup: Setup, wish: Wish) -> f64 {
    let mut world = World::new(setup);
    let client = answer(&mut world, wish);
    (client.last_heard() - client.times[0]).as_secs_f64()
}

fn streaming(world: &mut World, tokens: usize) -> u64 {
    let id = world.submit(wish(99, 100, tokens)).unwrap();
    world.run_until(|world| world.clients[&id].times.len() > 10);
    id
}

fn error(world: &World, id: u64) -> String {
    world.clients[&id].end.clone().unwrap().unwrap_err().to_string()
}

fn kinds(world: &World) -> Vec<&str> {
    world.incidents.iter().map(|(_, incident)| incident.kind.as_str()).collect()
}

#[test]
fn a_long_prompt_keeps_the_deadline_and_most_of_its_speed() {
    for workers in [1, 4] {
        let mut world = World::new(setup(workers));
        let stream = streaming(&mut world, 500);
        let long = answer(&mut world, wish(1, 20_000, 1));
        let reading = (long.last_heard() - long.times[0]).as_secs_f64();
        let gap = world.clients[&stream].times.array_windows().map(|[a, b]| *b - *a).max().unwrap();
        assert!(gap < Duration::from_millis(110), "{gap:?} on {workers}");
        assert!(reading < 1.5 * seconds(setup(workers), wish(1, 20_000, 1)), "{reading} on {workers}");
    }
}

#[test]
fn a_short_prompt_overtakes_a_long_one() {
    let mut world = World::new(setup(1));
    let long = world.submit(wish(1, 30_000, 1)).unwrap();
    let short = answer(&mut world, wish(2, 50, 1)).last_heard();
    assert!(short < world.clients[&long].last_heard() / 2);
}

#[test]
fn stages_read_a_prompt_at_the_same_time() {
    let time = |workers| {
        let setup = setup(workers);
        seconds(Setup { limits: Limits { rows: 128, ..setup.limits }, ..setup }, wish(1, 4096, 1))
    };
    assert!(time(1) / time(4) > 3.5);
}

#[test]
fn guesses_pay_on_a_copy_and_cost_nothing_on_noise() {
    let slow_link = Setup { latency: Duration::from_millis(5), ..hybrid() };
    for off in [setup(1), slow_link] {
        let on = Setup { settings: Settings { speculate: true, ..off.settings.clone() }, ..off.clone() };
        let gain = |surprise| {
            let wish = Wish { surprise, ..wish(1, 10, 1000) };
            seconds(off.clone(), wish.clone()) / seconds(on.clone(), wish)
        };
        assert!(gain(0.0) > 4.0 && gain(1.0) > 0.99, "{} and {}", gain(0.0), gain(1.0));
    }
}

#[test]
fn a_head_is_used_while_it_pays() {
    let guessed = |surprise| {
        let settings = Settings { speculate: true, ..Settings::default() };
        let mut world = World::new(Setup { head: true, settings, ..setup(1) });
        answer(&mut world, Wish { surprise, ..wish(1, 10, 2000) });
        world.status().totals
    };
    let (useful, useless) = (guessed(0.3), guessed(1.0));
    assert!(useful.accepted_tokens > 1100 && useless.guessing_steps < 150, "{useful:?} and {useless:?}");
}

#[test]
fn a_hybrid_reuses_a_conversation_whose_last_turn_is_rewritten() {
    let mut world = World::new(hybrid());
    let first = Wish { boundaries: vec![200, 700, 1000], ..wish(1, 1005, 600) };
    let told = answer(&mut world, first.clone()).tokens.clone();
    let mut cached = |kept: usize| {
        let prompt = [&told[..kept], &wish(kept as u64, 100, 1).prompt].concat();
        answer(&mut world, Wish { prompt, ..first.clone() }).cached_tokens
    };
    assert_eq!([told.len(), 1002, 700, 210].map(&mut cached), [1472, 960, 640, 192]);
}

#[test]
fn equal_prompts_that_come_together_are_read_once() {
    for setup in [setup(2), hybrid()] {
        let mut world = World::new(setup);
        (0..4).for_each(|seed| drop(world.submit(Wish { seed, ..wish(1, 9000, 5) })));
        world.finish();
        assert_eq!(world.status().totals.prompt_tokens, 9000 + 3 * 40);
    }
}

#[test]
fn the_prefix_used_longest_ago_goes_first_and_from_its_end() {
    let mut world = World::new(setup(1));
    let cached =
        [1, 2, 1, 3, 1, 2].map(|seed| answer(&mut world, wish(seed, 250 * 64 + 1, 1)).cached_tokens / 64);
    assert_eq!(cached, [0, 0, 250, 0, 250, 99]);
}

#[test]
fn a_fault_is_named_and_costs_only_the_last_page() {
    let mut world = World::new(setup(3));
    let stream = streaming(&mut world, 50);
    world.device(1).unwrap().passing = Some(Fault::Sum("blk.7.ffn".into()));
    world.finish();
    let [(_, incident)] = &world.incidents[..] else { panic!("{:?}", world.incidents) };
    assert_eq!((&incident.worker, incident.layer), (&world.status().stages[1].worker, Some(7)));
    assert_eq!((incident.operation.as_str(), incident.position), ("blk.7.ffn", Some(109)));
    assert_eq!((world.status().totals.prompt_tokens, world.clients[&stream].repairs), (136, 1));
}

#[test]
fn a_value_that_is_not_finite_fails_only_its_own_request() {
    let mut world = World::new(setup(2));
    let prompts = [vec![2; 30], vec![3; 30], vec![4; 30], vec![5; 30], vec![6, POISON], vec![7; 30]];
    let ids = prompts.map(|prompt| world.submit(Wish { prompt, ..wish(0, 0, 9) }).unwrap());
    world.finish();
    assert_eq!(ids.map(|id| world.clients[&id].end == Some(Ok(()))), [true, true, true, true, false, true]);
    assert!(error(&world, ids[4]).contains("blk.3.ffn computed a value that is not finite"));
}

#[test]
fn a_condemned_kernel_ends_only_the_answers_that_it_touched() {
    let mut world = World::new(setup(2));
    let earlier = streaming(&mut world, 200);
    world.device(0).unwrap().bad_kernel = Some(BadKernel { phase: Phase::Prefill, steps: 0, audit_after: 5 });
    world.deceived = true;
    let touched = world.submit(wish(1, 20, 200)).unwrap();
    world.run_for(Duration::from_millis(200));
    answer(&mut world, wish(2, 20, 5));
    assert_eq!(world.clients[&earlier].end, Some(Ok(())));
    assert!(error(&world, touched).contains("failed an audit of blk.2.ffn"));
}

/// Twenty faults, with a token between any two. Returns the workers in quarantine.
fn quarantined(setup: Setup, interval: Duration) -> usize {
    let mut world = World::new(setup);
    let member = world.seats[0];
    for _ in 0..20 {
        world
            .workers
            .get_mut(&member)
            .unwrap()
            .device
            .iter_mut()
            .for_each(|device| device.passing = Some(Fault::Activations));
        answer(&mut world, wish(1, 5, 3));
        world.run_for(interval);
    }
    world.status().quarantined.len()
}

#[test]
fn quarantine_takes_frequent_faults_and_another_device() {
    let (often, seldom) = (Duration::from_secs(1), Duration::from_secs(200));
    assert_eq!(
        [quarantined(setup(2), often), quarantined(setup(2), seldom), quarantined(setup(1), often)],
        [1, 0, 0]
    );
}

#[test]
fn a_device_that_never_works_is_quarantined_even_if_it_is_needed() {
    let mut world = World::new(setup(1));
    let stream = streaming(&mut world, 50);
    world.device(0).unwrap().lasting = Some(Fault::Cache("blk.0.attn".into()));
    world.finish();
    assert_eq!(kinds(&world), [["cache"; 6].as_slice(), &["quarantine"]].concat());
    assert!(error(&world, stream).contains("every worker is quarantined"));
    world.run_for(Duration::from_secs(600));
    answer(&mut world, wish(1, 5, 5));
}

#[test]
fn a_device_that_hangs_is_found_and_a_slow_step_is_not() {
    assert!(seconds(Setup { step: 0.5, row: 0.4, ..setup(1) }, wish(1, 5000, 2)) < 2010.0);
    let mut world = World::new(setup(3));
    let (stream, hung) = (streaming(&mut world, 50), world.status().stages[1].worker.clone());
    world.workers.get_mut(&world.seats[1]).unwrap().silent = true;
    world.finish();
    assert_eq!((&world.clients[&stream].end, &world.status().quarantined[0].worker), (&Some(Ok(())), &hung));
    assert!(world.now < Duration::from_secs(65));
}

#[test]
fn streams_wait_a_minute_for_a_worker_that_is_needed() {
    for (away, survives) in [(55, true), (65, false)] {
        let mut world = World::new(Setup { needed: 2, ..setup(2) });
        let stream = streaming(&mut world, 50);
        world.kill(world.seats[0], Duration::ZERO);
        world.run_for(Duration::from_secs(away));
        let refusal = world.submit(wish(1, 5, 5)).unwrap_err();
        assert!(
            matches!(&refusal, RequestError::Unavailable(cause) if cause.contains("1024 MiB")),
            "{refusal}"
        );
        world.join();
        world.finish();
        assert_eq!(world.clients[&stream].end == Some(Ok(())), survives);
    }
}

#[test]
fn a_worker_that_helps_is_taken_up_when_idle_or_within_a_minute() {
    for (tokens, wait) in [(20, 2), (10_000, 62)] {
        let mut world = World::new(Setup { settings: Settings::default(), ..setup(1) });
        streaming(&mut world, tokens);
        for _ in 0..2 {
            world.join();
            world.run_for(Duration::from_secs(wait));
            assert_eq!((world.status().state, world.status().stages.len()), (State::Ready, 2));
        }
        world.finish();
        assert_eq!((world.status().spare.len(), kinds(&world)), (1, vec![]));
    }
}

#[test]
fn a_failure_is_blamed_on_the_device_behind_a_broken_link() {
    let cases: [(&[_], _); 3] = [
        (&[(0, Site::NextLink)], 1),
        (&[(2, Site::NextLink)], 2),
        (&[(2, Site::Link), (1, Site::Device)], 1),
    ];
    for (reports, culprit) in cases {
        let mut world = World::new(setup(3));
        let culprit = world.status().stages[culprit].worker.clone();
        reports.iter().for_each(|&(seat, site)| world.report_failure(world.seats[seat], site, "it broke"));
        world.run_for(Duration::from_secs(1));
        assert_eq!((kinds(&world), &world.incidents[0].1.worker), (vec!["failure"], &culprit));
    }
}

#[test]
fn a_start_goes_on_without_a_worker_that_cannot_load() {
    let mut world = World::starting(setup(3));
    world.workers.first_entry().unwrap().get_mut().refusal = Some(Site::Device);
    world.run_until(|world| world.status().state == State::Ready);
    assert_eq!((world.status().stages.len(), world.status().quarantined.len()), (2, 1));
}

#[test]
fn workers_beyond_the_layers_stay_spare() {
    let mut world = World::new(setup(LAYERS));
    let stream = streaming(&mut world, 50);
    (0..2).for_each(|_| world.join());
    world.kill(world.seats[0], Duration::from_millis(1));
    world.finish();
    assert_eq!((&world.clients[&stream].end, world.status().spare.len()), (&Some(Ok(())), 1));
}

#[test]
fn bad_requests_are_refused_with_the_cause() {
    let mut world =
        World::new(Setup { limits: Limits { rows: 16, pages: 1, slots: 1, snapshots: 0 }, ..setup(1) });
    let mut refusal = |wish| world.submit(wish).unwrap_err().to_string();
    assert!(refusal(wish(1, 64, 1)).contains("has 64 tokens, but the context holds 64"));
    assert!(refusal(wish(1, 0, 1)).contains("empty"));
    assert!(refusal(wish(1, 5, 0)).contains("at least one token"));
    assert!(refusal(Wish { prompt: vec![100], ..wish(1, 0, 1) }).contains("token 100"));
    assert!(refusal(Wish { surprise: f32::NAN, ..wish(1, 1, 1) }).contains("temperature"));
    let results: Vec<_> = (0..MAX_QUEUED + 2).map(|_| world.submit(wish(1, 1, 1)).err()).collect();
    assert_eq!(results[MAX_QUEUED..], [None, Some(RequestError::Busy(MAX_QUEUED))]);
}
