//! Workers that have only the token find their coordinator.

use crate::cluster::{Model, OPEN, Worker, answer};
use crate::network::{DELAYED, GIGABIT, LOSSY, Lan, Links};
use crate::process::{ONE_CPU, Process, assert_refused, tandem};
use crate::server::Server;

const PROMPT: &str = "The three longest rivers of Europe are";

fn three_workers_serve_what_none_could_hold(model: &Model, links: Links) {
    let Some(lan) = Lan::new(4, links) else { return };
    let (memory, context) = (format!("--memory {}", model.memory), format!("--context {}", model.context));
    let alone = format!("{ONE_CPU} {memory} {context}");
    assert_refused(&mut tandem(&["run", &model.path, PROMPT], &alone), &["does not fit"]);
    let expected = answer(&model.alone(), PROMPT, 32);

    let _workers = Worker::everywhere(&lan, &memory);
    lan[0].run(|| {
        let server = Server::ready(&model.path, &format!("{OPEN} {context} --wait-for 3 --split layers"));
        assert_eq!(answer(&server, PROMPT, 32), expected);
        let status = server.status();
        println!("{links:?}: {}\n{}", status["links"], expected[0]["text"]);
        assert_eq!(status["stages"].as_array().unwrap().len(), 3);
        for link in status["links"].as_array().unwrap() {
            assert!(link["latency"].as_f64().unwrap() >= links.delay.as_secs_f64(), "{link}");
        }
    });
}

#[test]
fn a_cluster_forms_over_slow_and_lossy_links() {
    three_workers_serve_what_none_could_hold(&Model::tiny(), LOSSY);
}

#[test]
#[ignore = "it needs a real model"]
fn a_cluster_forms_round_a_real_model() {
    for links in [GIGABIT, DELAYED, LOSSY] {
        three_workers_serve_what_none_could_hold(&Model::real(), links);
    }
}

#[test]
fn a_worker_passes_by_another_cluster_and_follows_its_own_to_a_new_host() {
    let (Some(lan), model) = (Lan::new(4, GIGABIT), Model::tiny()) else { return };
    let mut stranger = lan[3].run(|| {
        let mut serve = tandem(&["serve", &model.path], OPEN);
        Process::start(serve.env("TANDEM_TOKEN", "f".repeat(64)))
    });
    stranger.says("Listening");
    let mut worker = Worker::start(&lan[2], "");
    worker.process.says(&format!("{}:7070 has a different join token", lan[3].address));
    for (host, listen) in [(&lan[0], "0.0.0.0"), (&lan[1], &lan[1].address)] {
        let options = format!("--devices none --cluster {listen}:0 --context 256");
        host.run(|| Server::ready(&model.path, &options));
    }
    assert!(!stranger.log().contains(&lan[2].address));
}

#[test]
fn only_a_coordinator_beyond_loopback_speaks_mdns() {
    let (Some(lan), model) = (Lan::new(1, GIGABIT), Model::tiny()) else { return };
    for (host, speaks) in [("127.0.0.1", false), ("0.0.0.0", true)] {
        lan[0].run(|| {
            let mut server = Server::start(&model.path, &format!("--devices none --cluster {host}:0"));
            let _worker = crate::process::worker(&server.entrance().replace(host, "127.0.0.1"), "local");
            server.await_health();
            let sockets = std::fs::read_to_string("/proc/thread-self/net/udp").unwrap();
            assert_eq!(sockets.contains(&format!(":{:04X} ", 5353)), speaks, "{sockets}");
        });
    }
}
