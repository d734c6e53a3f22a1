//! A worker dies, freezes or is cut off in the middle of an answer.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::cluster::{Model, OPEN, Worker, answer, await_stages};
use crate::network::{GIGABIT, LOSSY, Lan};
use crate::process::eventually;
use crate::server::Server;

const ANSWER_TOKENS: usize = 96;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Partition,
}

fn total(server: &Server, name: &str) -> u64 {
    server.status()["totals"][name].as_u64().unwrap()
}

/// Of at least 600 tokens.
fn long_prompt() -> String {
    (0..120).map(|number| format!("{number} is ")).collect::<String>() + "and so on. After these come"
}

fn has_lost(status: &Value, worker: &Worker) -> bool {
    status["links"].as_array().unwrap().iter().all(|link| link["worker"] != worker.host.address)
}

fn answers_survive(model: &Model, fault: Fault) {
    let Some(lan) = Lan::new(4, GIGABIT) else { return };
    // The middle stage is struck once it has been sent so many rows.
    let cases = [("prefill", long_prompt(), 200), ("decode", "Once upon a time,".into(), 60)];
    let alone = model.alone();
    let expected = cases.each_ref().map(|(_, prompt, _)| answer(&alone, prompt, ANSWER_TOKENS));
    drop(alone);
    let mut workers = Worker::everywhere(&lan, "");
    lan[0].run(|| {
        let server =
            Server::ready(&model.path, &format!("{OPEN} --context 2048 --wait-for 3 --split layers"));
        for ((phase, prompt, rows), expected) in cases.iter().zip(expected) {
            let middle = await_stages(&server, 3)["stages"][1]["worker"].take();
            let victim = workers.iter_mut().find(|worker| middle == worker.host.address).unwrap();
            let generated = total(&server, "generated_tokens");
            victim.host.cut_after(rows * model.row_bytes);
            thread::scope(|scope| {
                let request = scope.spawn(|| answer(&server, prompt, ANSWER_TOKENS));
                eventually("the cut", || victim.host.is_cut().then_some(()));
                let struck = Instant::now();
                match fault {
                    Fault::Kill => victim.process.signal("KILL"),
                    Fault::Freeze => victim.process.signal("STOP"),
                    Fault::Partition => (),
                }
                let made = (total(&server, "generated_tokens") - generated) as usize;
                assert!(made < ANSWER_TOKENS && (made > 0) == (*phase == "decode"), "{made} tokens");
                if !matches!(fault, Fault::Partition) {
                    victim.host.mend();
                }
                eventually("the loss", || has_lost(&server.status(), victim).then_some(()));
                let noticed = struck.elapsed();
                assert_eq!(request.join().unwrap(), expected);
                println!(
                    "{fault:?} in {phase}: noticed in {noticed:.2?}, answered in {:.1?}",
                    struck.elapsed()
                );
                // The quick tests share their machine, and cannot be timed.
                assert!(!model.is_real() || noticed < Duration::from_secs(3));
            });
            match fault {
                Fault::Kill => victim.restart(),
                Fault::Freeze => victim.process.signal("CONT"),
                Fault::Partition => {
                    victim.process.says("the coordinator has gone");
                    victim.host.mend();
                }
            }
        }
    });
}

#[test]
fn an_answer_survives_a_kill() {
    answers_survive(&Model::tiny(), Fault::Kill);
}

#[test]
fn an_answer_survives_a_freeze() {
    answers_survive(&Model::tiny(), Fault::Freeze);
}

#[test]
fn an_answer_survives_a_partition() {
    answers_survive(&Model::tiny(), Fault::Partition);
}

#[test]
#[ignore = "it needs a real model"]
fn a_real_answer_survives_each_fault() {
    for fault in [Fault::Kill, Fault::Freeze, Fault::Partition] {
        answers_survive(&Model::real(), fault);
    }
}

#[test]
#[ignore = "it needs a real model"]
fn a_really_busy_worker_on_a_lossy_link_is_not_taken_for_dead() {
    let (Some(lan), model) = (Lan::new(2, LOSSY), Model::real()) else { return };
    let _workers = Worker::everywhere(&lan, "");
    lan[0].run(|| {
        let server = Server::ready(&model.path, &format!("{OPEN} --context 4096"));
        let start = Instant::now();
        answer(&server, &long_prompt().repeat(6), 1);
        println!("{} tokens took {:.1?}", total(&server, "prompt_tokens"), start.elapsed());
        assert_eq!(server.status()["incidents"], Value::Array(Vec::new()));
    });
}
