//! Single bits, flipped in all that a worker keeps and receives.

use std::collections::BTreeMap;

use fastrand::Rng;
use tandem_kernels::{Device, Op, Target};
use tandem_step::{PAGE_TOKENS, Verify};

use crate::cluster::{CULPRIT, Cluster, request, settings};
use crate::models;
use crate::saboteur::{Plot, Scene};

/// Each fills a page, so that most flips in the cache strike a token.
const PROMPT: usize = PAGE_TOKENS + 3;

/// Flips a bit, and returns the kind of incident that it should be.
fn flip(scene: &mut Scene, rng: &mut Rng) -> &'static str {
    let sequences: Vec<_> = scene.batch.sequences().collect();
    let (_, sequence, pages) = sequences[rng.usize(..sequences.len())];
    let (victim, slot) = (&mut *scene.victim, sequence.slot);
    let cache = rng.usize(..victim.find(|op| matches!(op, Op::Attend(_))).len());
    let state = rng.usize(..victim.find(|op| matches!(op, Op::Recur(_))).len());
    let page = pages[rng.usize(..sequence.start as usize / PAGE_TOKENS)];
    let (kind, target) = match rng.u8(..20) {
        0 | 1 => ("weights", Target::Matrix(rng.choice(&victim.matrices).unwrap()[0])),
        2 => ("weights", Target::Vector(rng.choice(&victim.vectors).unwrap()[0])),
        3..6 => ("cache", Target::Keys { cache, page }),
        6..9 => ("cache", Target::Values { cache, page }),
        9..13 => ("state", Target::State { state, slot }),
        13..15 => ("state", Target::History { state, slot }),
        _ => {
            let value = &mut scene.input[rng.usize(..scene.input.len())];
            *value = f32::from_bits(value.to_bits() ^ 1 << rng.u32(..32));
            return "activations";
        }
    };
    victim.flip(target, rng.u64(..));
    kind
}

/// Flips one bit for each seed from `FIRST` to `END`.
pub fn release_no_wrong_token<const FIRST: usize, const END: usize>(device: Device) {
    let (model, plot) = (models::hybrid(true), Plot::default());
    let clean = Cluster::new(device, &model, Verify::Standard, None);
    let settings = tandem_coordinator::Settings { keep_failing_devices: true, ..settings(Verify::Standard) };
    let cluster = Cluster::with(device, &model, settings, Some(&plot));
    // A few requests take turns, alone and in pairs.
    let requests = |round: usize| {
        (0..1 + round % 5 / 4).map(move |index| request(round % 5 + index, PROMPT, 5)).collect()
    };
    let wanted: Vec<_> = (0..5).map(|round| clean.ask_together(requests(round))).collect();

    let (mut outcomes, mut counted) = (BTreeMap::<_, [usize; 2]>::new(), 0);
    for round in FIRST..END {
        let (mut rng, (sender, flipped)) = (Rng::with_seed(round as u64), std::sync::mpsc::channel());
        let mut steps = -rng.i32(0..3)..;
        plot.set(move |scene| {
            let decodes = scene.batch.sequences().all(|(_, sequence, _)| sequence.start as usize >= PROMPT);
            if decodes && steps.next() == Some(0) {
                sender.send(flip(scene, &mut rng)).unwrap();
            }
        });
        let answers = cluster.ask_together(requests(round));
        let (kind, mut incidents) = (flipped.try_recv().unwrap(), cluster.incidents());
        incidents.retain(|incident| incident.number > counted);
        assert!(answers == wanted[round % 5], "flip {round} in {kind}: {answers:?} after {incidents:?}");
        assert!(
            incidents.iter().all(|incident| incident.worker == CULPRIT),
            "flip {round} in {kind}: {incidents:?}"
        );
        outcomes.entry(kind).or_default()
            [usize::from(incidents.iter().any(|incident| incident.kind == kind))] += 1;
        counted = incidents.last().map_or(counted, |incident| incident.number);
    }
    crate::note(format!("{device}: flips that were [never read, caught]: {outcomes:?}"));
    // The rest fell on padding, or on experts that no token chose.
    assert!(outcomes.values().all(|[unread, caught]| caught > unread), "{outcomes:?}");
    assert_eq!(outcomes["activations"][0], 0);
}
