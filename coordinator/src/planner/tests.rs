//! Plans for a model with the shapes of Llama 3.1 8B, on invented workers.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use tandem_model::{Attention, Experts, FeedForward, Format, Layer, Mixer, Model, ModelSpec, Rope};
use tandem_proto::cluster::{Device, Link};

use crate::members::{Member, Members};
use crate::{Forecast, Settings, Split};

const GIB: u64 = 1 << 30;
const GIGABIT: Link = Link { latency: 200e-6, bandwidth: 115e6 };
const WIFI: Link = Link { latency: 3e-3, bandwidth: 20e6 };
const FIBRE: Link = Link { latency: 10e-6, bandwidth: 5e9 };

/// 4.2 GiB, and a GiB of KV for 8,192 tokens.
static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| model(FeedForward::Dense { width: 14_336 }));

fn model(feed_forward: FeedForward) -> Arc<Model> {
    let (bias, head_norms, gated) = (false, false, false);
    let mixer = Mixer::Attention(Attention {
        heads: 32,
        kv_heads: 8,
        head_dim: 128,
        bias,
        head_norms,
        gated,
        scale: 1.0,
    });
    let spec = ModelSpec {
        architecture: "llama".into(),
        hidden: 4096,
        vocab: 128_256,
        context: 65_536,
        norm_epsilon: 1e-5,
        rope: Rope::new(5e5, 128),
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        tied: false,
        layers: vec![Layer { mixer, feed_forward }; 32],
    };
    Arc::new(
        Model::synthetic(spec, |_| Format::Q4_K, |_, _| unreachable!("a plan reads no weights")).unwrap(),
    )
}

/// On host number `host`, with so many GB/s.
fn worker(host: u8, link: Link, gibibytes: f64, bandwidth: f64) -> Member {
    let device = Device {
        description: format!("{bandwidth} GB/s"),
        memory: (gibibytes * GIB as f64) as u64,
        bandwidth: bandwidth * 1e9,
        compute: bandwidth * 50e9,
        prefill_rows: 512,
        part: 1.0,
        bus: Some(Link { latency: 3e-6, bandwidth: 6e9 }),
        ..Device::default()
    };
    let address = (host > 0).then(|| SocketAddr::from(([192, 0, 2, host], 1)));
    Member { name: String::new(), device, address, link: Some(link) }
}

fn local(gibibytes: f64, bandwidth: f64) -> Member {
    worker(0, GIGABIT, gibibytes, bandwidth)
}

fn plan_with(model: &Arc<Model>, workers: &[Member], settings: &Settings) -> Forecast {
    let named = |(id, member): (u64, &Member)| (id, Member { name: format!("w{id}"), ..member.clone() });
    Forecast::of(model, settings, &Members((0..).zip(workers).map(named).collect()))
}

fn plan(workers: &[Member], split: Split, context: Option<usize>) -> Forecast {
    plan_with(&MODEL, workers, &Settings { split, context, ..Settings::default() })
}

/// Such as "w1 0-16, w0 16-32".
fn seats(plan: &Forecast) -> String {
    let seat =
        |seat: &crate::StageStatus| format!("{} {}-{}", seat.worker, seat.layers.start, seat.layers.end);
    Vec::from_iter(plan.stages.iter().map(seat)).join(", ")
}

#[track_caller]
fn assert_reason(plan: &Forecast, words: &str) {
    assert!(plan.reasons.iter().any(|reason| reason.contains(words)), "{:#?}", plan.reasons);
}

#[test]
fn the_link_decides_between_ranks_stages_and_a_spare() {
    let pair =
        |link, bandwidth| plan(&[1, 2].map(|host| worker(host, link, 24.0, bandwidth)), Split::Auto, None);
    assert_eq!(seats(&pair(FIBRE, 50.0)), "w0 0-32, w1 0-32");
    assert_eq!(seats(&pair(GIGABIT, 50.0)), "w0 0-16, w1 16-32");
    assert_eq!(seats(&pair(WIFI, 800.0)), "w0 0-32");
    assert_reason(&pair(FIBRE, 50.0), "64 sums");
    assert_reason(&pair(GIGABIT, 50.0), "do not share layers");
    assert_reason(&pair(WIFI, 800.0), "w1 is spare: as one more stage it would make a request");
}

#[test]
fn cards_of_one_host_are_ranks_and_hosts_are_stages() {
    let workers = [1, 2, 1, 2].map(|host| worker(host, GIGABIT, 3.0, 100.0));
    let plan = plan(&workers, Split::Auto, Some(32_768));
    assert_eq!(seats(&plan), "w0 0-16, w2 0-16, w1 16-32, w3 16-32");
}

#[test]
fn a_slow_device_is_used_only_when_needed_or_asked_for() {
    let workers = |gibibytes| [local(gibibytes, 900.0), local(64.0, 20.0)];
    assert_eq!(seats(&plan(&workers(24.0), Split::Auto, None)), "w0 0-32");
    assert_eq!(seats(&plan(&workers(24.0), Split::Layers, None)), "w1 0-1, w0 1-32");
    let needed = plan(&workers(6.0), Split::Auto, Some(32_768));
    assert_eq!(seats(&needed), "w1 0-9, w0 9-32");
    assert_reason(&needed, "On w1 alone it would take");
}

#[test]
fn a_slower_plan_is_taken_if_only_that_holds_the_context_that_is_wanted() {
    let wanting = |wanted_context, slow| {
        let settings = Settings { wanted_context, ..Settings::default() };
        plan_with(&MODEL, &[local(6.0, 900.0), local(slow, 20.0)], &settings).context
    };
    assert!(wanting(0, 64.0) < 32_768 && wanting(32_768, 64.0) >= 32_768);
    assert_eq!(wanting(32_768, 0.5), wanting(0, 0.5));
}

#[test]
fn shares_follow_speed_unless_memory_forbids() {
    let share = |gibibytes| plan(&[local(gibibytes, 900.0), local(4.0, 300.0)], Split::Tensor, Some(16_384));
    let of_the_fast = |plan: Forecast| plan.stages.iter().find(|seat| seat.worker == "w0").unwrap().share;
    assert!((of_the_fast(share(8.0)) - 0.75).abs() < 0.02);
    assert!(of_the_fast(share(4.0)) < 0.65);
}

#[test]
fn workers_on_one_card_share_its_memory_and_its_speed() {
    let mut half = local(10.0, 900.0);
    (half.device.memory_pool, half.device.hardware) = ("card".into(), "card".into());
    let workers = [half.clone(), Member { address: worker(1, GIGABIT, 0.0, 0.0).address, ..half }];
    let (one, two) = (plan(&workers, Split::Auto, None), plan(&workers, Split::Tensor, None));
    assert_eq!((seats(&one).as_str(), one.stages[0].offered_bytes), ("w0 0-32", 10 * GIB));
    assert!(two.stages.iter().all(|seat| seat.offered_bytes == 5 * GIB));
    assert!(two.decode_tok_s < one.decode_tok_s);
}

#[test]
fn the_context_is_the_most_that_fits() {
    let context = |gibibytes| plan(&[local(gibibytes, 100.0)], Split::Auto, None).context;
    assert_eq!([context(7.0) - context(6.0), context(99.0)], [8192, 65_536]);
}

#[test]
fn a_refusal_gives_the_exact_shortfall_and_context() {
    for count in [1, 3] {
        let workers = |more: u64| vec![local(6.0 / count as f64 + more as f64 / 1024.0, 100.0); count];
        let refused = plan(&workers(0), Split::Auto, Some(32_768));
        let (text, most) = (refused.refusal.unwrap(), refused.max_context);
        assert!(text.ends_with(&format!("--context {most} would fit")), "{text}");
        let fits = |more, context| plan(&workers(more), Split::Auto, Some(context)).fits;
        assert!(fits(0, most) && !fits(0, most + 1));
        let short: u64 = text.split("needs ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(fits(short, 32_768) && !fits(short - 1, 32_768), "{text}");
    }
    let refusal =
        |gibibytes, context| plan(&[local(gibibytes, 100.0)], Split::Auto, context).refusal.unwrap();
    assert!(refusal(4.0, None).contains("add a device"));
    assert!(refusal(99.0, Some(70_000)).contains("65536"));
}

#[test]
fn experts_that_do_not_fit_a_card_run_on_its_cpu() {
    let model = model(FeedForward::Experts(Experts { count: 64, used: 4, width: 1024, shared_width: None }));
    let plan = |gibibytes| {
        let mut card = local(gibibytes, 900.0);
        card.device.is_card = true;
        plan_with(
            &model,
            &[card, local(32.0, 50.0)],
            &Settings { context: Some(32_768), ..Settings::default() },
        )
    };
    assert_eq!(seats(&plan(24.0)), "w0 0-32");
    let small = plan(11.0);
    assert_eq!(seats(&small), "w0 0-32, w1 0-32");
    assert_reason(&small, "do not fit w0, and run on w1");
    let [card, cpu] = &small.stages[..] else { unreachable!() };
    // A layer's experts take 432 MiB.
    assert!(cpu.kv_bytes == 0 && card.offered_bytes - card.planned_bytes < 432 << 20);
}

#[test]
fn a_card_with_room_has_pages_for_several_contexts() {
    let kv_contexts = |is_card, context| {
        let mut worker = local(80.0, 900.0);
        worker.device.is_card = is_card;
        plan(&[worker], Split::Auto, context).stages[0].kv_bytes / (8 * GIB)
    };
    assert_eq!(
        [kv_contexts(true, None), kv_contexts(false, None), kv_contexts(true, Some(65_536))],
        [4, 1, 1]
    );
}

fn any_worker(rng: &mut Rng, hosts: u8) -> Member {
    let host = rng.u8(1..=hosts);
    let link = [GIGABIT, GIGABIT, WIFI, FIBRE][usize::from(host) % 4];
    worker(host, link, 0.1 * 100f64.powf(rng.f64()), 10.0 * 100f64.powf(rng.f64()))
}

/// Every plan on the way must also hold each layer once, within its workers' memory.
#[test]
fn one_more_worker_is_never_slower() {
    for (seed, count) in (0..).zip([64].into_iter().chain([7; 40])) {
        let mut rng = Rng::with_seed(seed);
        let (hosts, context) = (rng.u8(1..=count), rng.bool().then(|| rng.usize(1..40_000)));
        let (mut workers, mut before) = (Vec::new(), f64::INFINITY);
        for _ in 0..count {
            workers.push(any_worker(&mut rng, hosts));
            let plan = plan(&workers, Split::Auto, context);
            let seconds = if plan.fits { plan.request_seconds } else { f64::INFINITY };
            assert!(
                seconds <= before,
                "seed {seed}: {seconds} s with {} workers, after {before}",
                workers.len()
            );
            before = seconds;
            assert!(plan.stages.iter().all(|seat| seat.planned_bytes <= seat.offered_bytes));
            let layers =
                plan.stages.iter().filter(|seat| seat.rank == 0).flat_map(|seat| seat.layers.clone());
            assert!(!plan.fits || layers.eq(0..32));
        }
    }
}
