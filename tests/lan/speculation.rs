//! What speculation gains or costs. Two servers, one without it, take turns, and their answers must be equal.

use std::time::Instant;

use serde_json::{Value, json};

use crate::cluster::Model;
use crate::network::{DELAYED, Lan};
use crate::process::{ONE_CPU, Process, tandem};
use crate::server::Server;

const TRAINED: &str = "tests/families/fixtures/trained";
const FILE: &str = r#"def read_orders(path):
    """Return the orders in a CSV file, without those that were cancelled."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row["status"] != "cancelled"]


def totals_by_customer(orders):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0.0) + amount
    return totals


def report(path, limit=10):
    totals = totals_by_customer(read_orders(path))
    for customer in sorted(totals, key=totals.get, reverse=True)[:limit]:
        print(f"{customer:30} {totals[customer]:10.2f}")
"#;

struct Task {
    name: &'static str,
    prompt: String,
    tokens: usize,
    rounds: usize,
}

fn chat(message: &str) -> String {
    format!("<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n")
}

fn rewrite() -> Task {
    let message =
        format!("```python\n{FILE}```\n\nRename `read_orders` to `load_orders`. Reply with the whole file.");
    Task { name: "a rewritten file", prompt: chat(&message), tokens: 200, rounds: 1 }
}

fn prose(rounds: usize) -> Task {
    let prompt = chat("Write a long story about a lighthouse keeper who finds a letter.");
    Task { name: "prose", prompt, tokens: 150, rounds }
}

fn recital() -> Task {
    Task { name: "a text known by heart", prompt: "The ferry left at si".into(), tokens: 300, rounds: 3 }
}

/// A greedy answer, and the seconds from its first token to its last.
fn answer(server: &Server, task: &Task) -> (String, f64) {
    let events = server.stream(json!({"prompt": task.prompt, "max_tokens": task.tokens, "temperature": 0}));
    let (mut text, mut start) = (String::new(), None);
    for event in events.filter_map(|event| serde_json::from_str::<Value>(&event).ok()) {
        start.get_or_insert_with(Instant::now);
        text += event["choices"][0]["text"].as_str().unwrap();
    }
    (text, start.unwrap().elapsed().as_secs_f64())
}

fn compare([on, off]: &[Server; 2], task: &Task) {
    let counts = || ["guessed", "accepted"].map(|kind| on.metric(&format!("tandem_{kind}_tokens_total")));
    for _ in 0..task.rounds {
        let before = counts();
        let [(text, with), (same, without)] = [on, off].map(|server| answer(server, task));
        assert_eq!(text, same);
        let [guessed, right] = [0, 1].map(|kind| counts()[kind] - before[kind]);
        let (name, gain) = (task.name, without / with);
        println!(
            "{name}: {with:.3} s against {without:.3} s, {gain:.2} times; {right} of {guessed} guesses right"
        );
    }
}

fn on_one_worker(model: &str, tasks: &[Task]) {
    let start = |mode| Server::ready(model, &format!("--devices cpu --context 1024 --speculate {mode}"));
    let servers = ["auto", "off"].map(start);
    tasks.iter().for_each(|task| compare(&servers, task));
}

fn on_two_with_delay(model: &str, task: Task) {
    let Some(lan) = Lan::new(3, DELAYED) else { return };
    let mut workers = Vec::new();
    let servers = [("auto", 7070), ("off", 7071)].map(|(mode, port)| {
        let address = format!("{}:{port}", lan[0].address);
        let join =
            || Process::start(&mut tandem(&["worker", "--join", &address, "--cache-size", "0"], ONE_CPU));
        workers.extend(lan[1..].iter().map(|host| host.run(join)));
        let cluster = format!("--devices none --cluster {address} --wait-for 2 --split layers");
        lan[0].run(|| Server::start(model, &format!("{cluster} --context 1024 --speculate {mode}")))
    });
    lan[0].run(|| {
        servers.iter().for_each(Server::await_health);
        compare(&servers, &task);
    });
}

#[test]
#[ignore = "a measurement"]
fn lookup_on_one_worker() {
    on_one_worker(&Model::real().path, &[rewrite(), prose(3)]);
}

#[test]
#[ignore = "a measurement"]
fn a_rewrite_with_delay() {
    on_two_with_delay(&Model::real().path, rewrite());
}

#[test]
#[ignore = "a measurement"]
fn prose_with_delay() {
    on_two_with_delay(&Model::real().path, prose(1));
}

#[test]
#[ignore = "a measurement"]
fn a_trained_head() {
    on_one_worker(TRAINED, &[recital()]);
    on_two_with_delay(TRAINED, recital());
}
