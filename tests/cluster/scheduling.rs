//! What the scheduler does with a request never changes one bit of its logits.

use std::sync::Arc;

use serde_json::{Value, json};
use tandem_coordinator::{Coordinator, Event, Request, Settings, Split, State, Totals};
use tandem_kernels::Device;
use tandem_model::Model;
use tandem_step::{Sampled, Sampling};
use tandem_transport::Node;
use tandem_worker::Worker;

use crate::process::PATIENCE;
use crate::server::Server;

const TRAINED: &str = "tests/families/fixtures/trained";
const REQUESTS: usize = 16;
const CONTEXT: usize = 256;
/// Half of the prompts start with the same tokens, as a system prompt does.
const SHARED: usize = 70;

/// Greedy or seeded. Few different tokens make answers repeat themselves, so that there is something to guess.
fn request(index: usize) -> Request {
    let text = |seed: u64, length: usize| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..length).map(move |_| rng.u32(..20))
    };
    let shared = SHARED * (index % 2);
    let prompt = Vec::from_iter(text(0, shared).chain(text(1 + index as u64, 3 + 6 * index)));
    let sampling = Sampling {
        temperature: [0.0, 0.1, 1.0][index % 3],
        seed: index as u64,
        logprobs: Some(2),
        ..Sampling::GREEDY
    };
    // The first few start together, and between them outgrow a tight pool.
    let answer = if index < 4 { 160 } else { 80 };
    Request {
        boundaries: vec![shared, prompt.len()],
        score_prompt: index == 5,
        ..Request::new(prompt, Some(answer), sampling)
    }
}

async fn ask(coordinator: &Coordinator, indices: impl IntoIterator<Item = usize>) -> Vec<Vec<Sampled>> {
    let (mut generations, mut answers) = (Vec::new(), Vec::new());
    for index in indices {
        generations.push(coordinator.generate(request(index)).await.unwrap());
    }
    for mut generation in generations {
        let mut events = Vec::new();
        while generation.recv_many(&mut events, usize::MAX).await > 0 {}
        answers.push(
            events.into_iter().map(|event| event.map(|Event { sampled, .. }| sampled).unwrap()).collect(),
        );
    }
    answers
}

/// All the answers: at once, or one by one from the last, so that the cache holds something else for each.
#[tokio::main]
async fn answers(model: &Arc<Model>, settings: Settings, together: bool) -> (Vec<Vec<Sampled>>, Totals) {
    let (node, workers) = (Node::default(), settings.local_workers);
    let (coordinator, door, driver) = tandem_coordinator::start(model.clone(), settings, node.clone());
    for _ in 0..workers {
        let (worker, door) =
            (Worker::new("local".into(), Device::Cpu { threads: 1 }, None).unwrap(), door.clone());
        tokio::spawn(worker.serve_locally(node.clone(), model.clone(), move |reports| door.admit(reports)));
    }
    let work = async {
        coordinator.watch().wait_for(|status| status.state == State::Ready).await.unwrap();
        if together {
            return ask(&coordinator, 0..REQUESTS).await;
        }
        let mut answers = Vec::new();
        for index in (0..REQUESTS).rev() {
            answers.splice(..0, ask(&coordinator, [index]).await);
        }
        answers
    };
    let answers = tokio::select! {
        answers = tokio::time::timeout(PATIENCE, work) => answers.unwrap(),
        Err(error) = driver => panic!("{error}"),
    };
    assert_eq!(coordinator.status().incidents, []);
    (answers, coordinator.status().totals)
}

fn check(path: &str) {
    let model = Arc::new(Model::open(path.as_ref()).unwrap());
    let settings = |local_workers, speculate, extra_pages| Settings {
        split: Split::Layers,
        context: Some(CONTEXT),
        remote_workers: Some(0),
        local_workers,
        speculate,
        extra_pages,
        ..Settings::default()
    };
    let (alone, _) = answers(&model, settings(1, false, 0), false);
    assert_eq!(alone[5].len(), request(5).prompt.len() - 1 + 80);
    let (mut guessed, mut accepted, mut preemptions) = (0, 0, 0);
    let (roomy, tight) = (REQUESTS * 4, 4);
    for (workers, speculate, pages, together) in [
        (1, false, roomy, true),
        (1, true, 0, false),
        (1, false, tight, true),
        (1, true, tight, true),
        (2, true, tight, true),
    ] {
        let (found, totals) = answers(&model, settings(workers, speculate, pages), together);
        assert!(
            found == alone,
            "{workers} workers, {pages} pages, speculate {speculate}, together {together}"
        );
        assert!(totals.cached_tokens > 0, "{totals:?}");
        preemptions += totals.preemptions;
        assert!(speculate || totals.guessed_tokens == 0);
        (guessed, accepted) = (guessed + totals.guessed_tokens, accepted + totals.accepted_tokens);
    }
    // Requests that guess go at their own pace, and may pass each other without running out of pages.
    assert!(preemptions > 0);
    assert!(0 < accepted && accepted < guessed, "{accepted} of {guessed} guesses were right");
}

#[test]
fn a_dense_model_answers_alike_in_a_crowd_with_guesses_and_after_preemption() {
    check("tests/families/fixtures/qwen3/model.gguf");
}

#[test]
fn so_does_a_hybrid() {
    check("tests/families/fixtures/qwen3_5_moe/model.gguf");
}

#[test]
fn so_does_a_hybrid_with_a_prediction_head() {
    check(TRAINED);
}

/// Its model knows a text by heart, which is not in the prompt, so only the head can guess it.
#[test]
fn a_trained_head_guesses_right() {
    let record: Value =
        serde_json::from_slice(&std::fs::read(format!("{TRAINED}/drafts.json")).unwrap()).unwrap();
    let (prompt, rest) = record["text"].as_str().unwrap().split_at(20);
    let server = Server::ready(TRAINED, "--devices cpu,cpu --threads 1 --split layers");
    let recite = |tokens: usize| {
        let answer = server.complete(&json!({"prompt": prompt, "temperature": 0, "max_tokens": tokens}));
        assert_eq!(answer["choices"][0]["text"], rest[..tokens]);
    };
    // Only the first draft's length does not depend on how busy the machine is.
    recite(5);
    let counts = ["guessed", "accepted"].map(|kind| server.metric(&format!("tandem_{kind}_tokens_total")));
    assert_eq!(counts, [3.0, 3.0]);
    recite(rest.len());
}
