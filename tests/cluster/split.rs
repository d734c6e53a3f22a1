//! Where layers are cut does not change one bit of the logits, and a tensor split only rounds differently. HTTP does not show `logits_sum`, which covers
//! them all, so the coordinator runs in this process.

use std::collections::BTreeSet;
use std::sync::Arc;

use tandem_coordinator::{Coordinator, Generation, Request, Settings, Split, State, Status};
use tandem_kernels::{Device, random};
use tandem_model::{Attention, Delta, Experts, FeedForward, Format, Layer, Mixer, Model, ModelSpec, Weight};
use tandem_step::{KvType, Sampled, Sampling};
use tandem_transport::{Identity, Node};
use tandem_worker::Worker;

use crate::process::{PATIENCE, TOKEN, worker};
use crate::skip;
use crate::tiny::Tiny;

/// From one token to several prefill chunks, with answers that cross into a new page.
const PROMPT_TOKENS: [usize; 6] = [1, 17, 60, 129, 300, 777];
const ANSWER_TOKENS: usize = 24;
const CPU: Device = Device::Cpu { threads: 1 };

fn requests(spec: &ModelSpec) -> [Request; PROMPT_TOKENS.len()] {
    let mut rng = fastrand::Rng::with_seed(2);
    PROMPT_TOKENS.map(|length| {
        let prompt =
            (0..length.min(spec.context - ANSWER_TOKENS)).map(|_| rng.u32(..spec.vocab as u32)).collect();
        Request::new(
            prompt,
            Some(ANSWER_TOKENS),
            Sampling { temperature: 1.0, seed: rng.u64(..), logprobs: Some(5), ..Sampling::GREEDY },
        )
    })
}

async fn collect(mut generation: Generation) -> Vec<Sampled> {
    let mut answer = Vec::new();
    while let Some(event) = generation.recv().await {
        answer.push(event.unwrap().sampled);
    }
    answer
}

/// The answers one at a time, which must be the same as all at once.
async fn ask(coordinator: Coordinator, spec: &ModelSpec) -> Vec<Vec<Sampled>> {
    let (mut alone, mut together) = (Vec::new(), Vec::new());
    for request in requests(spec) {
        alone.push(collect(coordinator.generate(request).await.unwrap()).await);
    }
    for request in requests(spec) {
        together.push(coordinator.generate(request).await.unwrap());
    }
    for (generation, alone) in together.into_iter().zip(&alone) {
        assert_eq!(collect(generation).await, *alone, "sharing steps changed an answer");
    }
    alone
}

/// Does `work` on a cluster of `local` devices in this process, and `remote` ones in processes of their own.
#[tokio::main]
async fn with_cluster<T>(
    model: &Arc<Model>,
    settings: Settings,
    (local, remote): (&[Device], usize),
    work: impl AsyncFnOnce(Coordinator) -> T,
) -> T {
    let identity = Identity::new(&TOKEN.parse().unwrap());
    let (listener, node) = Node::listen("127.0.0.1:0", &identity).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let context = Some(model.spec().context.min(2048));
    let settings = Settings { context, local_workers: local.len(), remote_workers: Some(remote), ..settings };
    let (coordinator, door, driver) = tandem_coordinator::start(model.clone(), settings, node.clone());
    let _processes: Vec<_> = (0..remote).map(|_| worker(&address, "remote")).collect();
    for &device in local {
        let worker = Worker::new("local".into(), device, None).unwrap();
        let (model, door) = (model.clone(), door.clone());
        tokio::spawn(worker.serve_locally(node.clone(), model, move |reports| door.admit(reports)));
    }
    let work = async {
        coordinator.watch().wait_for(|status| status.state == State::Ready).await.unwrap();
        assert_eq!(coordinator.status().stages.len(), local.len() + remote);
        work(coordinator).await
    };
    tokio::select! {
        result = tokio::time::timeout(PATIENCE, work) => result.unwrap(),
        Err(error) = driver => panic!("{error}"),
        ended = door.listen(listener, &identity) => panic!("the door closed: {ended:?}"),
    }
}

/// What a cluster answers if each stage has so many `ranks`.
fn answers(path: &str, ranks: usize, (local, remote): (usize, usize)) -> Vec<Vec<Sampled>> {
    let model = Arc::new(Model::open(path.as_ref()).unwrap());
    let split = if ranks == 1 { Split::Layers } else { Split::Tensor };
    let settings = Settings { split, ranks: Some(ranks), ..Settings::default() };
    with_cluster(&model, settings, (&vec![CPU; local], remote), async |coordinator| {
        assert!(coordinator.status().stages.iter().all(|seat| seat.ranks == ranks));
        let answers = ask(coordinator.clone(), model.spec()).await;
        assert_eq!(coordinator.status().incidents, []);
        answers
    })
}

/// Compares one remote worker with clusters of so many local and remote ones.
fn check(path: &str, clusters: &[(usize, usize)]) {
    let one = answers(path, 1, (0, 1));
    let sums: BTreeSet<_> =
        one.iter().flatten().map(|token| token.logprobs.as_ref().unwrap().logits_sum).collect();
    assert_eq!(sums.len(), PROMPT_TOKENS.len() * ANSWER_TOKENS, "each token must have logits of its own");
    for &(local, remote) in clusters {
        assert_eq!(answers(path, 1, (local, remote)), one, "{local} local and {remote} remote workers");
    }
}

#[test]
fn several_workers_give_the_logits_of_one() {
    check(Tiny::new().path(), &[(0, 2), (1, 1), (1, 0), (2, 2)]);
}

/// With three workers, two have recurrent state and no KV.
#[test]
fn a_hybrid_with_experts_splits_likewise() {
    check("tests/families/fixtures/qwen3_5_moe/model.gguf", &[(0, 2), (1, 2)]);
}

/// The likeliest token must have nearly the same log probability, for as long as the same tokens are drawn.
#[track_caller]
fn assert_near(answers: &[Vec<Sampled>], others: &[Vec<Sampled>]) {
    for (answer, other) in answers.iter().zip(others) {
        let best = |sampled: &Sampled| sampled.logprobs.as_ref().unwrap().top[0].1;
        let agreed = answer.iter().zip(other).take_while(|(one, other)| one.token == other.token).count();
        let mut compared = answer.iter().zip(other).take(agreed + 1);
        assert!(compared.all(|(one, other)| (best(one) - best(other)).abs() < 0.02));
    }
}

#[test]
fn ranks_give_the_same_bits_in_any_process_and_as_stages() {
    let path = "tests/families/fixtures/qwen3_5/model.gguf";
    let two = answers(path, 2, (2, 0));
    assert_near(&two, &answers(path, 1, (1, 0)));
    assert_eq!(answers(path, 2, (0, 2)), two, "two processes");
    assert_eq!(answers(path, 2, (3, 1)), two, "two stages of two ranks");
    assert_near(&answers(path, 3, (1, 2)), &two);
}

#[test]
#[ignore = "a software adapter is slow to compile the kernels"]
fn unlike_devices_match_the_reference() {
    if let Err(error) = Device::Wgpu(0).open() {
        return skip(error);
    }
    let mut devices = vec![CPU, Device::Wgpu(0), Device::Cuda(0)];
    devices.retain(|device| device.open().is_ok());
    let model = Arc::new(Model::open("tests/families/fixtures/qwen3_5_moe/model.gguf".as_ref()).unwrap());
    let run = |devices: &[Device], split| {
        with_cluster(&model, Settings { split, ..Settings::default() }, (devices, 0), async |coordinator| {
            let mut answers = Vec::new();
            for request in requests(model.spec()).into_iter().take(4) {
                answers.push(collect(coordinator.generate(request).await.unwrap()).await);
            }
            assert_eq!(coordinator.status().incidents, []);
            answers
        })
    };
    let expected = run(&[Device::Reference], Split::Layers);
    assert_near(&run(&devices, Split::Layers), &expected);
    assert_near(&run(&devices, Split::Tensor), &expected);
}

/// Large enough that the fixed costs of a backend, which a plan leaves out, are small beside it.
fn sizeable(format: Format, mixers: &[Mixer], feed_forward: FeedForward) -> Arc<Model> {
    let layers = mixers.iter().cycle().take(4).map(|&mixer| Layer { mixer, feed_forward }).collect();
    let small = Model::open(Tiny::new().path().as_ref()).unwrap().spec().clone();
    let format =
        |weight: &Weight| if weight.rows <= 16 || weight.columns < 256 { Format::F32 } else { format };
    let make = |weight: &Weight, format| random::weight(&mut fastrand::Rng::with_seed(1), format, weight);
    Arc::new(Model::synthetic(ModelSpec { hidden: 512, vocab: 8192, layers, ..small }, format, make).unwrap())
}

#[test]
fn memory_is_as_planned() {
    let (bias, head_norms, gated) = (false, false, true);
    let attention = Mixer::Attention(Attention {
        heads: 8,
        kv_heads: 2,
        head_dim: 64,
        bias,
        head_norms,
        gated,
        scale: 0.1,
    });
    let delta = Mixer::Delta(Delta { key_heads: 2, value_heads: 4, tiled: false });
    let experts = FeedForward::Experts(Experts { count: 8, used: 2, width: 512, shared_width: Some(512) });
    let dense = FeedForward::Dense { width: 1536 };
    let cases = [
        (sizeable(Format::Q4_K, &[attention], dense), Split::Layers, KvType::F16, 1),
        (sizeable(Format::F16, &[attention], dense), Split::Tensor, KvType::Q8, 3),
        (sizeable(Format::IQ2_XS, &[delta, attention], experts), Split::Tensor, KvType::F16, 2),
        (sizeable(Format::Q6_K, &[delta, attention], experts), Split::Layers, KvType::Q8, 2),
    ];
    for (model, split, kv, workers) in cases {
        let settings = Settings { split, kv, verify: tandem_step::Verify::Off, ..Settings::default() };
        let Status { stages, .. } =
            with_cluster(&model, settings, (&vec![CPU; workers], 0), async |it| it.status());
        for seat in stages {
            let ratio = seat.allocated_bytes as f64 / seat.planned_bytes as f64;
            println!("{split:?} over {workers}: {ratio:.4} of {} bytes", seat.planned_bytes);
            assert!((0.97..1.03).contains(&ratio), "{ratio} of the plan: {seat:#?}");
            assert_eq!(seat.loaded_bytes, seat.weight_bytes);
        }
    }
}
