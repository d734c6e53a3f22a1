//! Many clients of all kinds, some of which hang up, for a long time.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use sysinfo::{Pid, System};

use crate::process::eventually;
use crate::server::Server;
use crate::tiny::Tiny;

const CLIENTS: u64 = 64;
const DURATION: Duration = Duration::from_secs(20 * 60);
/// Different requests. Each must always get the same answer.
const KINDS: u64 = 400;

fn request(kind: u64) -> Value {
    let (mut rng, mut family) = (Rng::with_seed(kind), Rng::with_seed(KINDS + kind % 8));
    let longest = if kind.is_multiple_of(10) { 3000 } else { 300 };
    let opening = String::from_iter((0..rng.usize(..longest)).map(|_| family.alphabetic()));
    json!({
        "prompt": format!("{opening} {kind}."),
        "max_tokens": rng.usize(1..200),
        "temperature": kind % 2,
        "seed": kind,
        "presence_penalty": u8::from(kind.is_multiple_of(7)),
    })
}

fn client(server: &Server, seed: u64, end: Instant, answers: &Mutex<HashMap<u64, Value>>) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut ask = || {
        let kind = rng.u64(..KINDS);
        if rng.usize(..3) == 0 {
            let mut events = server.stream(request(kind)).take(rng.usize(..40));
            return assert_eq!(events.find(|event| event.starts_with("{\"error\"")), None);
        }
        let text = server.complete(&request(kind))["choices"][0]["text"].take();
        assert_eq!(*answers.lock().unwrap().entry(kind).or_insert(text.clone()), text, "request {kind}");
    };
    std::iter::from_fn(|| (Instant::now() < end).then(&mut ask)).count()
}

#[test]
#[ignore = "takes 20 minutes"]
fn sixty_four_clients_for_twenty_minutes() {
    let tiny = Tiny::new();
    let server = Server::ready(tiny.path(), "--devices cpu,cpu --threads 1 --split layers --context 4096");
    let (end, answers) = (Instant::now() + DURATION, Mutex::default());
    let (requests, memory) = std::thread::scope(|scope| {
        let (server, answers) = (&server, &answers);
        let clients =
            Vec::from_iter((0..CLIENTS).map(|seed| scope.spawn(move || client(server, seed, end, answers))));
        let memory = [(); 4].map(|()| {
            std::thread::sleep(DURATION / 4);
            let pid = Pid::from_u32(server.process.id());
            System::new_all().unwrap().process(pid).unwrap().memory()
        });
        (clients.into_iter().map(|client| client.join().unwrap()).sum::<usize>(), memory)
    });
    let idle = |status: &Value| status["load"]["running"] == 0 && status["load"]["queued"] == 0;
    let status = eventually("an idle cluster", || Some(server.status()).filter(idle));
    println!("{requests} requests; resident bytes {memory:?}; {}", status["totals"]);
    assert_eq!((&status["load"]["pages_used"], &status["incidents"]), (&json!(0), &json!([])));
    assert!(memory[3] < memory[0] + memory[0] / 10);
}
