//! Failures that users have reported of other engines. Each is shown to do harm with the checks off.

use tandem_coordinator::{Incident, RequestError, Settings, Split};
use tandem_kernels::{Device, Op, Target};
use tandem_model::{Format, Tensor};
use tandem_step::{PREFILL_ALIGNMENT, Phase, Verify};

use crate::cluster::{Answer, CULPRIT, Cluster, request, settings};
use crate::models;
use crate::saboteur::{Plot, Scene, changed};

fn assert_blamed(cluster: &Cluster, device: Device, incident: &Incident, kind: &str) {
    let found = (incident.kind.as_str(), incident.worker.as_str(), &incident.device);
    assert_eq!(found, (kind, CULPRIT, &device.to_string()), "{incident:?}");
    assert!(incident.layer.is_some_and(|layer| cluster.culprit().layers.contains(&layer)), "{incident:?}");
    assert!(!incident.operation.is_empty() && incident.position.is_some(), "{incident:?}");
}

/// The largest difference in the log probabilities of the likeliest tokens, rank by rank, at the first `places`.
fn drift(answer: &Answer, clean: &Answer, places: usize) -> f32 {
    let top = |answer: &Answer| -> Vec<(u32, f32)> {
        answer.as_ref().unwrap()[..places]
            .iter()
            .flat_map(|sampled| sampled.logprobs.clone().unwrap().top)
            .collect()
    };
    top(answer).iter().zip(top(clean)).map(|(a, b)| (a.1 - b.1).abs()).fold(0.0, f32::max)
}

/// Once, at a ragged tile near the 100th prompt, a kernel writes over the cache and the weights beside its buffer.
fn stray_writes() -> Plot {
    let (plot, mut prompts) = (Plot::default(), 0);
    plot.set(move |scene| {
        let (_, sequence, pages) = scene.batch.sequences().next().unwrap();
        if sequence.start == 0 && !scene.rows().is_multiple_of(PREFILL_ALIGNMENT) {
            prompts += 1;
        }
        if prompts == 100 && sequence.start > 0 {
            prompts += 1;
            let matrix = Target::Matrix(scene.victim.matrices[0][0]);
            for target in [Target::Keys { cache: 0, page: pages[0] }, matrix] {
                (0..2048).step_by(7).for_each(|bit| scene.victim.flip(target, bit));
            }
        }
    });
    plot
}

pub fn stray_writes_change_none_of_300_answers(device: Device) {
    let model = models::hybrid(false);
    let run = |verify, plot: Option<Plot>, prompts: usize| {
        let cluster = Cluster::new(device, &model, verify, plot.as_ref());
        ((0..prompts).map(|seed| cluster.ask(request(seed, 5 + seed % 23, 4))).collect::<Vec<_>>(), cluster)
    };
    let (clean, _) = run(Verify::Standard, None, 300);
    assert!(clean.iter().all(|answer| answer.as_ref().is_ok_and(|answer| answer.len() == 4)));

    let (unchecked, _) = run(Verify::Off, Some(stray_writes()), 115);
    assert_eq!(unchecked[..95], clean[..95]);
    assert!((110..115).all(|index| unchecked[index] != clean[index]), "the damage lasts");

    let (answers, cluster) = run(Verify::Standard, Some(stray_writes()), 300);
    assert!(answers == clean, "{:?}", cluster.incidents());
    let incidents = cluster.incidents();
    assert_blamed(
        &cluster,
        device,
        incidents.iter().find(|incident| incident.kind == "weights").unwrap(),
        "weights",
    );
    assert!(incidents.iter().all(|incident| incident.worker == CULPRIT), "{incidents:?}");
}

pub fn delta_net_that_fails_at_depth_is_replaced(device: Device) {
    const DEPTH: usize = 700;
    let (model, plot) = (models::hybrid(false), Plot::default());
    plot.set(|scene| {
        let (ops, deep) = (scene.victim.find(|op| matches!(op, Op::Recur(_))), scene.depth() > DEPTH);
        scene.victim.set_wrong(&ops, Phase::Prefill, deep);
    });
    let ask = |cluster: &Cluster| [600, 900].map(|prompt| cluster.ask(request(prompt, prompt, 8)));
    let clean = ask(&Cluster::new(device, &model, Verify::Standard, None));
    let unchecked = ask(&Cluster::new(device, &model, Verify::Off, Some(&plot)));
    assert!(unchecked[0] == clean[0] && unchecked[1] != clean[1]);

    let cluster = Cluster::new(device, &model, Verify::Standard, Some(&plot));
    let answers = ask(&cluster);
    let [incident] = &cluster.incidents()[..] else { panic!("{:?}", cluster.incidents()) };
    assert_blamed(&cluster, device, incident, "kernel");
    assert!(incident.operation.ends_with("ssm") && incident.position >= Some(DEPTH), "{incident:?}");
    assert_eq!(answers[0], clean[0]);
    // The plain kernel rounds in its own way.
    assert!(drift(&answers[1], &clean[1], 1) < 0.05);
    assert_eq!(answers[1], cluster.ask(request(900, 900, 8)));
}

fn with_scales(tensor: &Tensor, scale: f32) -> Tensor {
    match tensor.format() {
        Format::FP8 => changed(tensor, |block| block[..4].copy_from_slice(&scale.to_le_bytes())),
        _ => tensor.clone(),
    }
}

fn without_scales() -> Plot {
    let plot = Plot { twin: Some(|tensor| with_scales(tensor, 1.0)), ..Plot::default() };
    plot.set(|scene| {
        let products = |op: &Op| matches!(op, Op::Project { .. } | Op::Gate { .. } | Op::Accumulate { .. });
        scene.victim.set_wrong(&scene.victim.find(products), Phase::Prefill, true);
    });
    plot
}

pub fn prefill_that_drops_fp8_scales_is_replaced(device: Device) {
    let (model, plot) = (models::fp8(), without_scales());
    let ask = |cluster: &Cluster| cluster.ask(request(1, 77, 8));
    let clean = ask(&Cluster::new(device, &model, Verify::Standard, None));
    assert!(drift(&ask(&Cluster::new(device, &model, Verify::Off, Some(&plot))), &clean, 1) > 0.1);

    let cluster = Cluster::new(device, &model, Verify::Standard, Some(&plot));
    assert!(drift(&ask(&cluster), &clean, 1) < 0.01);
    let incidents = cluster.incidents();
    assert!(
        !incidents.is_empty() && incidents.iter().all(|incident| incident.cause.contains("FP8")),
        "{incidents:?}"
    );
    incidents.iter().for_each(|incident| assert_blamed(&cluster, device, incident, "kernel"));
}

pub fn status_lists_the_kernels_that_ran(device: Device) {
    let (model, plot) = (models::fp8(), without_scales());
    let count = |kernels: &[String], words: [&str; 2]| {
        kernels.iter().filter(|kernel| words.iter().all(|word| kernel.contains(word))).count()
    };
    let kernels = Cluster::new(device, &model, Verify::Standard, None).culprit().kernels;
    assert!(count(&kernels, ["prefill", "FP8"]) > 0 && count(&kernels, ["decode", "FP8"]) > 0, "{kernels:?}");
    assert_eq!(count(&kernels, ["", "plain"]), 0, "{kernels:?}");

    let cluster = Cluster::new(device, &model, Verify::Standard, Some(&plot));
    let first = cluster.ask(request(1, 77, 8));
    let kernels = cluster.culprit().kernels;
    assert!(
        count(&kernels, ["prefill", "plain"]) > 0 && count(&kernels, ["decode", "plain"]) == 0,
        "{kernels:?}"
    );

    assert!(count(&kernels, ["prefill", "failed an audit"]) > 0, "{kernels:?}");

    // After a reload they are not tried again.
    let (condemned, mut once) = (cluster.incidents().len(), Some(0));
    plot.set(move |scene| {
        once.take()
            .into_iter()
            .for_each(|bit| scene.victim.flip(Target::Matrix(scene.victim.matrices[0][0]), bit))
    });
    assert_eq!(cluster.ask(request(1, 77, 8)), first);
    let kernels = cluster.culprit().kernels;
    assert!(count(&kernels, ["prefill", "plain"]) > 0 && count(&kernels, ["", "failed"]) == 0, "{kernels:?}");
    assert_eq!(cluster.incidents().len(), condemned + 1);
}

/// The feed-forward kernel of decode is wrong in these of the culprit's steps past the self-test.
fn wrong_gate(steps: std::ops::Range<usize>) -> Plot {
    let (plot, mut seen) = (Plot::default(), 0..);
    plot.set(move |scene: &mut Scene| {
        if scene.batch.phase() == Phase::Decode && scene.depth() > 40 {
            let ops = scene.victim.find(|op| matches!(op, Op::Gate { .. }));
            scene.victim.set_wrong(&ops, Phase::Decode, steps.contains(&seen.next().unwrap()));
        }
    });
    plot
}

pub fn a_condemned_kernel_ends_the_answers_that_it_made(device: Device) {
    let cluster = Cluster::new(device, &models::fp8(), Verify::Standard, Some(&wrong_gate(10..usize::MAX)));
    let answer = cluster.ask(request(1, 50, 200));
    std::assert_matches!(&answer, Err(RequestError::Failed(cause)) if cause.contains("audit"));
    assert_blamed(&cluster, device, &cluster.incidents()[0], "kernel");
    assert_eq!(cluster.ask(request(2, 50, 70)).unwrap().len(), 70);
    assert_eq!(cluster.incidents().len(), 1);
}

pub fn the_rank_at_fault_is_blamed(device: Device) {
    let (model, plot) = (models::fp8(), without_scales());
    let ranks = |plot| {
        Cluster::with(device, &model, Settings { split: Split::Tensor, ..settings(Verify::Standard) }, plot)
    };
    let (clean, cluster) = (ranks(None).ask(request(1, 77, 8)), ranks(Some(&plot)));
    let first = cluster.ask(request(1, 77, 8));
    assert!(drift(&first, &clean, 1) < 0.01);

    let mut steps = 0..;
    plot.set(move |scene| {
        let page = scene.batch.sequences().next().unwrap().2[0];
        if steps.next() == Some(3) {
            scene.victim.flip(Target::Values { cache: 1, page }, 0);
        }
    });
    assert_eq!(cluster.ask(request(1, 77, 8)), first);
    let incidents = cluster.incidents();
    let (last, earlier) = incidents.split_last().unwrap();
    assert_blamed(&cluster, device, last, "cache");
    assert!(!earlier.is_empty());
    earlier.iter().for_each(|incident| assert_blamed(&cluster, device, incident, "kernel"));
}

pub fn full_verification_releases_no_wrong_token(device: Device) {
    let (model, ask) = (models::fp8(), |cluster: &Cluster| cluster.ask(request(1, 50, 20)));
    let clean = ask(&Cluster::new(device, &model, Verify::Full, None));
    // One wrong step falls between two sampled audits.
    let sampled = Cluster::new(device, &model, Verify::Standard, Some(&wrong_gate(10..11)));
    assert!(drift(&ask(&sampled), &clean, 20) > 0.005);
    assert_eq!(sampled.incidents(), []);

    let cluster = Cluster::new(device, &model, Verify::Full, Some(&wrong_gate(10..11)));
    assert!(drift(&ask(&cluster), &clean, 20) < 0.005);
    let [incident] = &cluster.incidents()[..] else { panic!("{:?}", cluster.incidents()) };
    assert_blamed(&cluster, device, incident, "kernel");
    assert_eq!(incident.position, Some(60));
}

pub fn values_that_are_not_finite_name_their_layer(device: Device) {
    let (model, plot) =
        (models::fp8(), Plot { twin: Some(|tensor| with_scales(tensor, 1e38)), ..Plot::default() });
    let mut steps = 0;
    plot.set(move |scene| {
        steps += usize::from(scene.depth() > 40);
        let last = scene.victim.find(|op| matches!(op, Op::Accumulate { .. })).pop();
        scene.victim.set_wrong(last.as_slice(), Phase::Decode, steps == 6);
    });
    let cluster = Cluster::new(device, &model, Verify::Standard, Some(&plot));
    let clean = Cluster::new(device, &model, Verify::Standard, None);
    assert_eq!(cluster.ask(request(1, 50, 20)), clean.ask(request(1, 50, 20)));
    let incident = &cluster.incidents()[0];
    assert_blamed(&cluster, device, incident, "not_finite");
    assert!(incident.operation.contains("ffn_down"), "{incident:?}");
}
