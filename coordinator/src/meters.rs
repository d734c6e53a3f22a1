//! The coordinator's metrics and its log of incidents.

use metrics::{counter, gauge};

use crate::{Incident, Load, State, Status, Totals};

pub(crate) fn record(status: &Status, workers: usize) {
    let Load { running, queued, pages_used, pages_cached, pages, snapshots_cached, .. } = status.load;
    for (name, value) in [
        ("tandem_ready", usize::from(status.state == State::Ready)),
        ("tandem_workers", workers),
        ("tandem_workers_quarantined", status.quarantined.len()),
        ("tandem_requests_running", running),
        ("tandem_requests_queued", queued),
        ("tandem_kv_pages_used", pages_used),
        ("tandem_kv_pages_cached", pages_cached),
        ("tandem_kv_pages", pages),
        ("tandem_snapshots_cached", snapshots_cached),
    ] {
        gauge!(name).set(value as f64);
    }
    let totals @ Totals { prompt_tokens, cached_tokens, generated_tokens, preemptions, .. } = status.totals;
    for (name, value) in [
        ("tandem_prompt_tokens_total", prompt_tokens),
        ("tandem_cached_tokens_total", cached_tokens),
        ("tandem_generated_tokens_total", generated_tokens),
        ("tandem_guessed_tokens_total", totals.guessed_tokens),
        ("tandem_accepted_tokens_total", totals.accepted_tokens),
        ("tandem_guessing_steps_total", totals.guessing_steps),
        ("tandem_preemptions_total", preemptions),
    ] {
        counter!(name).absolute(value);
    }
    gauge!("tandem_acceptance_length").set(totals.acceptance_length());
}

/// The position is left out of the labels, where it would make a series of each incident.
pub(crate) fn report(incident: Incident) {
    tracing::error!("incident {}: {incident}; {}", incident.number, incident.repair);
    let Incident { kind, worker, device, layer, operation, .. } = incident;
    let layer = layer.map(|layer| layer.to_string()).unwrap_or_default();
    let labels =
        [("kind", kind), ("worker", worker), ("device", device), ("layer", layer), ("operation", operation)];
    counter!("tandem_incidents_total", &labels).increment(1);
}
