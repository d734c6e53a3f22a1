//! What a healthy cluster does and reports.

use serde_json::{Value, json};

use crate::process::{ONE_CPU, assert_mentions, eventually, output, tandem, worker};
use crate::server::Server;
use crate::tiny::{LAYERS, Tiny};

#[test]
fn status_and_metrics_describe_the_cluster() {
    let tiny = Tiny::new();
    let options = "--devices none --cluster 127.0.0.1:0 --wait-for 2 --split layers --context 256";
    let mut server = Server::start(tiny.path(), options);
    let _first = worker(&server.entrance(), "twin");
    server.process.says("1 of 2 workers");
    assert_eq!(server.get("/health").0, 503);
    for url in [&server.url, &format!("{}/v1/", server.url), &server.url.replace("http://", "")] {
        assert_mentions(&output(&mut tandem(&["status", "--url", url], "")), &["not ready", "1 of 2"]);
    }

    let _second = worker(&server.entrance(), "twin");
    server.await_health();
    let before = ["tandem_prompt_tokens_total", "tandem_generated_tokens_total"]
        .map(|name| (name, server.metric(name)));
    server.complete(&json!({"prompt": "Hello", "max_tokens": 7}));
    assert_eq!(before.map(|(name, count)| server.metric(name) - count), [5.0, 7.0]);
    assert_eq!(["tandem_ready", "tandem_workers"].map(|name| server.metric(name)), [1.0, 2.0]);

    let status = eventually("an idle cluster", || {
        Some(server.status()).filter(|status| status["load"]["running"] == 0)
    });
    assert_eq!((&status["state"], &status["context"]), (&json!("ready"), &json!(256)));
    let [first, last] = &status["stages"].as_array().unwrap()[..] else { panic!("{status}") };
    let cut = &first["layers"]["end"];
    assert_eq!(first["layers"], json!({"start": 0, "end": cut}));
    assert_eq!(last["layers"], json!({"start": cut, "end": LAYERS}));
    for stage in [first, last] {
        assert_eq!(stage["loaded_bytes"], stage["weight_bytes"]);
        assert!(stage["kernels"][0].is_string());
    }

    let printed = |options| output(&mut tandem(&["status", "--url", &server.url], options));
    assert_eq!(serde_json::from_str::<Value>(&printed("--json")).unwrap()["stages"], status["stages"]);
    assert_mentions(&printed(""), &["is ready", "on twin,", "on twin#2,", "kernels on", "0 of 4 in use"]);
}

#[test]
fn bench_reports_what_it_ran() {
    let tiny = Tiny::new();
    let options =
        "--devices cpu,cpu --threads 1 --split layers --prompt 70 --generate 9 --depth 65 --streams 3 --json";
    let report: Value = serde_json::from_str(&output(&mut tandem(&["bench", tiny.path()], options))).unwrap();
    for speed in ["prefill_tok_s", "decode_tok_s"] {
        assert!(report[speed].as_f64().unwrap() > 0.0, "{report}");
    }
    assert_eq!(["hardware", "plan"].map(|list| report[list].as_array().unwrap().len()), [2, 2]);
    assert_eq!(
        ["prompt", "generate", "depth", "streams"].map(|name| &report["settings"][name]),
        [70, 9, 65, 3]
    );
    assert_eq!(report["model_hash"].as_str().unwrap().len(), 64);
    assert_eq!(report["commit"], env!("TANDEM_COMMIT"));
}

#[test]
fn bench_times_a_prompt_beside_other_streams() {
    let (tiny, options) = (Tiny::new(), format!("{ONE_CPU} --prompt 2000 --beside 2 --repeat 1 --json"));
    let report: Value =
        serde_json::from_str(&output(&mut tandem(&["bench", tiny.path()], &options))).unwrap();
    let [median, most] = ["median", "max"].map(|name| report["gap_s"][name].as_f64().unwrap());
    assert!(0.0 < most && median <= most && report["next_turn_s"].as_f64().unwrap() > 0.0, "{report}");
    assert_eq!(report["settings"]["speculate"], "off");
}

#[test]
fn a_seed_repeats_its_answer() {
    let tiny = Tiny::new();
    let server = Server::ready(tiny.path(), &format!("{ONE_CPU} --context 256"));
    let served = |seed: u64| {
        let answer =
            server.complete(&json!({"prompt": "Hello", "max_tokens": 40, "temperature": 1, "seed": seed}));
        answer["choices"][0]["text"].as_str().unwrap().to_owned()
    };
    let first = served(7);
    assert_ne!(served(8), first);
    assert_eq!(served(7), first);
    let options = format!("{ONE_CPU} --context 256 --max-tokens 40 --temperature 1 --seed 7");
    assert_eq!(output(&mut tandem(&["run", tiny.path(), "Hello"], &options)), first + "\n");
}

#[test]
fn a_client_that_leaves_frees_its_pages() {
    let tiny = Tiny::new();
    let server = Server::ready(tiny.path(), ONE_CPU);
    let stream = server.endless_stream();
    let load = server.status()["load"].take();
    assert!(load["running"] == 1 && load["pages_used"] != 0, "{load}");

    drop(stream);
    eventually("the pages to be freed", || (server.status()["load"]["pages_used"] == 0).then_some(()));
    let (generated, context) = (server.metric("tandem_generated_tokens_total"), &server.status()["context"]);
    assert!(generated < context.as_f64().unwrap() / 2.0, "the answer ran on to {generated} tokens");
}
