//! Measurements on a real model, beside llama.cpp's RPC if `LLAMA_BIN` names the folder of its programs.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use crate::cluster::{Model, OPEN, Worker};
use crate::network::{DELAYED, GIGABIT, LOSSY, Lan, Links};
use crate::process::{Process, eventually, output, tandem};
use crate::server::Server;

const PROMPT: usize = 256;
const GENERATE: usize = 32;

fn own(lan: &Lan, model: &Model) -> [f64; 2] {
    let _workers = Worker::everywhere(lan, &format!("--memory {}", model.memory));
    let test = format!("--prompt {PROMPT} --generate {GENERATE} --repeat 1 --json");
    let options = format!("{OPEN} --wait-for 3 --split layers {test}");
    let report = lan[0].run(|| output(&mut tandem(&["bench", &model.path], &options)));
    let report: Value = serde_json::from_str(&report).unwrap();
    ["prefill_tok_s", "decode_tok_s"].map(|speed| report[speed].as_f64().unwrap())
}

fn llama(lan: &Lan, model: &Model, programs: &Path) -> [f64; 2] {
    let start = |address: &str| {
        Process::start(Command::new(programs.join("ggml-rpc-server")).args(["-t", "1", "-H", address]))
    };
    let _servers: Vec<_> = lan[1..].iter().map(|host| host.run(|| start(&host.address))).collect();
    let addresses: Vec<_> = lan[1..].iter().map(|host| format!("{}:50052", host.address)).collect();
    let report = lan[0].run(|| {
        addresses.iter().for_each(|address| drop(eventually(address, || TcpStream::connect(address).ok())));
        let options = format!("-p {PROMPT} -n {GENERATE} -r 1 --no-warmup -t 1 -ngl 99 -o json");
        let mut bench = Command::new(programs.join("llama-bench"));
        output(bench.args(["-rpc", &addresses.join(","), "-m", &model.path]).args(options.split(' ')))
    });
    let report: Value = serde_json::from_str(&report).unwrap();
    [0, 1].map(|test| report[test]["avg_ts"].as_f64().unwrap())
}

fn compare(links: Links) {
    let (Some(lan), model) = (Lan::new(4, links), Model::real()) else { return };
    let show = |name: &str, measure: &dyn Fn() -> [f64; 2]| {
        let (start, [prefill, decode]) = (Instant::now(), measure());
        assert!(prefill > 0.0 && decode > 0.0);
        println!(
            "{name}, {links:?}: prefill {prefill:.1}, decode {decode:.1}, {:.0?} in all",
            start.elapsed()
        );
    };
    show("Tandem", &|| own(&lan, &model));
    if let Some(programs) = std::env::var_os("LLAMA_BIN") {
        show("llama.cpp", &|| llama(&lan, &model, programs.as_ref()));
    }
}

#[test]
#[ignore = "a measurement"]
fn tokens_at_a_gigabit() {
    compare(GIGABIT);
}

#[test]
#[ignore = "a measurement"]
fn tokens_with_delay() {
    compare(DELAYED);
}

#[test]
#[ignore = "a measurement"]
fn tokens_with_delay_and_loss() {
    compare(LOSSY);
}

/// What the worker itself reports, with an empty cache and then a full one.
#[test]
#[ignore = "a measurement"]
fn weights() {
    for links in [GIGABIT, DELAYED, LOSSY] {
        let (Some(lan), model) = (Lan::new(2, links), Model::real()) else { return };
        let mut worker = Worker::start(&lan[1], "");
        for cache in ["empty", "full"] {
            let server = lan[0].run(|| Server::ready(&model.path, &format!("{OPEN} --context 256")));
            let log = worker.process.log();
            let last =
                |words| log.lines().rfind(|line| line.contains(words)).unwrap().split_once("INFO").unwrap().1;
            println!("{links:?}, {cache} cache:\n{}\n{}", last("joined"), last("fetched"));
            assert_eq!(last("fetched").contains("fetched 0.0 MiB"), cache == "full");
            drop(server);
            worker.restart();
        }
    }
}
