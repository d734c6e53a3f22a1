//! The files in `deploy/` name only metrics and options that exist.

use std::collections::BTreeSet;

use crate::cluster::answer;
use crate::process::{eventually, output, tandem, worker};
use crate::server::Server;
use crate::tiny::Tiny;

fn read(file: &str) -> String {
    std::fs::read_to_string(format!("{}/deploy/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn words<'a>(text: &'a str, start: &str) -> BTreeSet<&'a str> {
    let words = text.split(|letter: char| !letter.is_alphanumeric() && !"_-".contains(letter));
    words.filter(|word| word.starts_with(start) && word.trim_matches('-').len() > 1).collect()
}

#[test]
fn the_alerts_and_the_dashboard_use_only_metrics_that_a_server_has() {
    let tiny = Tiny::new();
    let mut server = Server::start(tiny.path(), "--devices none --cluster 127.0.0.1:0 --context 256");
    let attic = worker(&server.entrance(), "attic");
    server.await_health();
    answer(&server, "Hello", 4);
    drop(attic);
    let page =
        eventually("an incident", || Some(server.get("/metrics").1).filter(|page| page.contains("attic")));

    let (alerts, dashboard) = (read("monitoring/alerts.yml"), read("monitoring/dashboard.json"));
    serde_json::from_str::<serde_json::Value>(&dashboard).unwrap();
    for used in [words(&alerts, "tandem_"), words(&dashboard, "tandem_")] {
        assert!(used.len() > 5);
        assert_eq!(&used - &words(&page, "tandem_"), BTreeSet::new());
    }
}

#[test]
fn the_services_use_only_options_that_exist() {
    for (command, file) in [
        ("serve", "systemd/tandem-serve.service"),
        ("serve", "compose.yaml"),
        ("serve", "kubernetes/coordinator.yaml"),
        ("worker", "systemd/tandem-worker.service"),
        ("worker", "kubernetes/workers.yaml"),
    ] {
        let (text, help) = (read(file), output(&mut tandem(&[command, "--help"], "")));
        assert!(!words(&text, "--").is_empty());
        assert_eq!(&words(&text, "--") - &words(&help, "--"), BTreeSet::new(), "{file}");
    }
}
