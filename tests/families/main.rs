//! Every family, from safetensors and from GGUF, on every backend, against transformers.
//!
//! `fixtures/make.py` makes the models and records what transformers computes from them.

mod depth;
mod drafter;
mod formats;
mod pass;

use std::io::Write;
use std::path::{Path, PathBuf};

use pass::{Record, distance};
use tandem_kernels::{Backend, Device};
use tandem_model::{FeedForward, Mixer, Model, ModelSpec, Rope};

/// The reference keeps keys and values in f16, where transformers has f32.
const REFERENCE_TOLERANCE: f32 = 0.005;
/// Fast backends may also round activations.
const FAST_TOLERANCE: f32 = 0.02;

/// Two and three ranks, even and uneven, and whether they share the output head.
const SPLITS: [(&[f64], bool); 4] =
    [(&[1.0, 1.0], true), (&[1.0, 2.5], false), (&[1.0, 1.0, 1.0], true), (&[3.0, 1.0, 2.0], true)];

/// Relative, so that the binary can run in a copy of the repository.
fn fixture(family: &str, file: &str) -> PathBuf {
    Path::new("tests/families/fixtures").join(family).join(file)
}

fn open(device: Device, subject: &str) -> Option<Box<dyn Backend>> {
    match device.open() {
        Err(error @ tandem_kernels::Error::Unavailable(_)) => {
            // Written past the harness, which captures `eprintln!`.
            let notice = format!("{subject} on {device} skipped: {error}\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
            None
        }
        backend => Some(backend.unwrap()),
    }
}

/// A tensor split must be as near to the unsplit model as that must be to transformers, and as near to transformers.
fn check(device: Device, family: &str, files: &[&str], tolerance: f32) {
    if open(device, family).is_none() {
        return;
    }
    let record = Record::read(&fixture(family, "expected.json"));
    for file in [""].iter().chain(files) {
        let path = fixture(family, file);
        let model = Model::open(&path).unwrap_or_else(|error| panic!("{error}"));
        let (whole, name) =
            (record.run(device, &model, model.spec()), format!("{} on {device}", path.display()));
        let from_transformers = distance(&whole, &record.expected());
        println!("{name}: {from_transformers:.5}");
        assert!(from_transformers <= tolerance, "{name} is {from_transformers} from transformers");
        let splits = SPLITS.map(|(shares, share_head)| (shares, model.divide(shares, share_head)));
        for (shares, division) in splits.into_iter().chain([(&[][..], model.divide_by_blocks(1))]) {
            let split = record.run_split(device, &model, &division);
            let distances = [distance(&split, &whole), distance(&split, &record.expected())];
            println!("{name}, split {shares:?}: {:.5} from unsplit", distances[0]);
            assert!(distances.iter().all(|&it| it <= tolerance), "{name}, split {shares:?}: {distances:?}");
        }
    }
}

macro_rules! families {
    ($($family:ident: $files:expr;)*) => {$(
        mod $family {
            use super::*;

            #[test]
            fn reference() {
                check(Device::Reference, stringify!($family), &$files, REFERENCE_TOLERANCE);
            }

            #[test]
            fn cpu() {
                check(Device::Cpu { threads: 2 }, stringify!($family), &$files, FAST_TOLERANCE);
            }

            #[test]
            fn cuda() {
                let _turn = Device::Cuda(0).take_turn();
                check(Device::Cuda(0), stringify!($family), &$files, FAST_TOLERANCE);
            }

            #[test]
            #[ignore = "a software adapter takes minutes to compile the kernels"]
            fn wgpu() {
                check(Device::Wgpu(0), stringify!($family), &$files, FAST_TOLERANCE);
            }
        }
    )*};
}

families! {
    llama: ["model-00001-of-00003.gguf"];
    mistral: ["model.gguf"];
    qwen2: ["model.gguf"];
    qwen3: ["model.gguf"];
    mixtral: ["model.gguf", "unstacked.gguf"];
    qwen3_moe: ["model.gguf"];
    qwen3_moe_nvfp4: ["model.gguf"];
    qwen3_5: ["model.gguf"];
    qwen3_5_moe: ["model.gguf"];
    granite: ["model.gguf"];
    granite_moe: ["model.gguf"];
}

type Mistake = fn(&mut ModelSpec);

fn change_mixers(spec: &mut ModelSpec, change: fn(&mut Mixer)) {
    spec.layers.iter_mut().for_each(|layer| change(&mut layer.mixer));
}

/// The fixtures are sharp enough that the tests above would fail if a feature were wrong.
#[test]
fn a_mistake_in_any_feature_shows() {
    let other_head_order: Mistake = |spec| {
        change_mixers(spec, |mixer| {
            if let Mixer::Delta(delta) = mixer {
                delta.tiled = !delta.tiled;
            }
        });
    };
    let no_head_norms: Mistake = |spec| {
        change_mixers(spec, |mixer| {
            if let Mixer::Attention(attention) = mixer {
                attention.head_norms = false;
            }
        });
    };
    let no_bias: Mistake = |spec| {
        change_mixers(spec, |mixer| {
            if let Mixer::Attention(attention) = mixer {
                attention.bias = false;
            }
        });
    };
    let usual_scale: Mistake = |spec| {
        change_mixers(spec, |mixer| {
            if let Mixer::Attention(attention) = mixer {
                attention.scale = 0.125;
            }
        });
    };
    let one_expert_fewer: Mistake = |spec| {
        if let FeedForward::Experts(experts) = &mut spec.layers[0].feed_forward {
            experts.used -= 1;
        }
    };
    let no_shared_expert: Mistake = |spec| {
        if let FeedForward::Experts(experts) = &mut spec.layers[0].feed_forward {
            experts.shared_width = None;
        }
    };
    let mistakes: &[(&str, &str, Mistake)] = &[
        ("llama", "no llama3 scaling", |spec| spec.rope = Rope::new(5e5, 128)),
        ("mistral", "no linear scaling", |spec| spec.rope = Rope::new(1e4, 64)),
        ("qwen2", "no bias", no_bias),
        ("qwen3", "no YaRN frequencies", |spec| spec.rope.frequencies = Rope::new(1e6, 128).frequencies),
        ("qwen3", "no YaRN magnitude", |spec| spec.rope.magnitude = 1.0),
        ("qwen3", "no head norms", no_head_norms),
        ("mixtral", "one expert fewer", one_expert_fewer),
        ("qwen3_moe", "one expert fewer", one_expert_fewer),
        ("qwen3_5", "the other head order", other_head_order),
        ("qwen3_5", "rope on whole heads", |spec| spec.rope = Rope::new(1e7, 256)),
        ("qwen3_5_moe", "the other head order", other_head_order),
        ("qwen3_5_moe", "no shared expert", no_shared_expert),
        ("granite", "no embedding scale", |spec| spec.embedding_scale = 1.0),
        ("granite", "no residual scale", |spec| spec.residual_scale = 1.0),
        ("granite", "the usual attention scale", usual_scale),
        ("granite", "another epsilon", |spec| spec.norm_epsilon = 1e-6),
        ("granite_moe", "no logit scale", |spec| spec.logit_scale = 1.0),
    ];
    for (family, mistake, make) in mistakes {
        let model = Model::open(&fixture(family, "")).unwrap();
        let mut spec = model.spec().clone();
        make(&mut spec);
        let record = Record::read(&fixture(family, "expected.json"));
        let distance = distance(&record.run(Device::Reference, &model, &spec), &record.expected());
        println!("{family} with {mistake}: {distance:.3}");
        assert!(distance > 2.0 * FAST_TOLERANCE, "{family} with {mistake} is only {distance} away");
    }
}
