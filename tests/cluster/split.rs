//! Where layers are cut does not change one bit of the logits. HTTP does not show `logits_sum`, which covers
//! them all, so the coordinator runs in this process.

use std::collections::BTreeSet;
use std::sync::Arc;

use tandem_coordinator::{Coordinator, Generation, Request, Settings, Split, State};
use tandem_kernels::Device;
use tandem_model::{Model, ModelSpec};
use tandem_step::{Sampled, Sampling};
use tandem_transport::{Identity, Node};
use tandem_worker::Worker;

use crate::process::{PATIENCE, TOKEN, worker};
use crate::tiny::Tiny;

/// From one token to several prefill chunks, with answers that cross into a new page.
const PROMPT_TOKENS: [usize; 6] = [1, 17, 60, 129, 300, 777];
const ANSWER_TOKENS: usize = 24;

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
async fn ask(coordinator: Coordinator, spec: &ModelSpec, stages: usize) -> Vec<Vec<Sampled>> {
    coordinator.watch().wait_for(|status| status.state == State::Ready).await.unwrap();
    assert_eq!(coordinator.status().stages.len(), stages);
    let (mut alone, mut together) = (Vec::new(), Vec::new());
    for request in requests(spec) {
        alone.push(collect(coordinator.generate(request).await.unwrap()).await);
    }
    for request in requests(spec) {
        together.push(coordinator.generate(request).await.unwrap());
    }
    for (generation, alone) in together.into_iter().zip(&alone) {
        assert_eq!(collect(generation).await, *alone, "sharing steps changed an answer on {stages} stages");
    }
    alone
}

/// What a cluster answers with `local` workers in this process, and `remote` ones in processes of their own.
#[tokio::main]
async fn answers(path: &str, local: usize, remote: usize) -> Vec<Vec<Sampled>> {
    let model = Arc::new(Model::open(path.as_ref()).unwrap());
    let identity = Identity::new(&TOKEN.parse().unwrap());
    let (listener, node) = Node::listen("127.0.0.1:0", &identity).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let settings = Settings {
        split: Split::Layers,
        context: Some(model.spec().context.min(2048)),
        local_workers: local,
        remote_workers: Some(remote),
        ..Settings::default()
    };
    let (coordinator, door, driver) = tandem_coordinator::start(model.clone(), settings, node.clone());
    let _processes: Vec<_> = (0..remote).map(|_| worker(&address, "remote")).collect();
    for _ in 0..local {
        let worker = Worker::new("local".into(), Device::Cpu { threads: 1 }, None).unwrap();
        let (model, door) = (model.clone(), door.clone());
        tokio::spawn(worker.serve_locally(node.clone(), model, move |reports| door.admit(reports)));
    }
    tokio::select! {
        answers = tokio::time::timeout(PATIENCE, ask(coordinator, model.spec(), local + remote)) => answers.unwrap(),
        Err(error) = driver => panic!("{error}"),
        ended = door.listen(listener, &identity) => panic!("the door closed: {ended:?}"),
    }
}

/// Compares one remote worker with clusters of so many local and remote ones.
fn check(path: &str, clusters: &[(usize, usize)]) {
    let one = answers(path, 0, 1);
    let sums: BTreeSet<_> =
        one.iter().flatten().map(|token| token.logprobs.as_ref().unwrap().logits_sum).collect();
    assert_eq!(sums.len(), PROMPT_TOKENS.len() * ANSWER_TOKENS, "each token must have logits of its own");
    for &(local, remote) in clusters {
        assert_eq!(answers(path, local, remote), one, "{local} local and {remote} remote workers");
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
