//! What `tandem plan` reports: the plan that a cluster would make, with nothing loaded.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tandem_model::Model;
use tokio::sync::mpsc;

use crate::assignment::Assigner;
use crate::members::{Members, News};
use crate::{Door, PlanError, Settings, StageStatus};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub model: String,
    pub fits: bool,
    /// Why it does not. Then only `max_context` of the rest is set.
    pub refusal: Option<String>,
    /// The most that `--context` could be on these devices.
    pub max_context: usize,
    pub context: usize,
    pub slots: usize,
    pub snapshots: usize,
    pub prefill_rows: usize,
    /// For one request. Decode is at the start of the context, and at its end.
    pub prefill_tok_s: f64,
    pub decode_tok_s: f64,
    pub decode_tok_s_when_full: f64,
    /// What the planner minimises.
    pub request_seconds: f64,
    pub stages: Vec<StageStatus>,
    pub spare: Vec<String>,
    pub reasons: Vec<String>,
}

/// The future ends once the workers that `settings` await have come through the door. They get no orders.
pub fn forecast(model: Arc<Model>, settings: Settings) -> (Door, impl Future<Output = Forecast>) {
    let (sender, mut news) = mpsc::unbounded_channel();
    let door = Door::new(model.clone(), sender);
    let work = async move {
        let (mut members, mut orders) = (Members::default(), Vec::new());
        while let Some(news) = news.recv().await {
            match news {
                News::Joined(id, member, its_orders) => {
                    members.add(id, member);
                    orders.push(its_orders);
                }
                News::Left(id) => drop(members.0.remove(&id)),
                _ => continue,
            }
            let (remote, all) = (members.remote(), members.0.len());
            if remote >= settings.remote_workers.unwrap_or(0)
                && all >= (remote + settings.local_workers).max(1)
            {
                let plan = Assigner::new(model.clone(), &settings).place(&members, 0, 0);
                if settings.remote_workers.is_some() || !matches!(plan, Err(PlanError::DoesNotFit { .. })) {
                    return Forecast::of(&model, &settings, &members);
                }
            }
        }
        Forecast { refusal: Some("no more workers can join".into()), ..Forecast::default() }
    };
    (door, work)
}

impl Forecast {
    pub(crate) fn of(model: &Arc<Model>, settings: &Settings, members: &Members) -> Self {
        let assigner = Assigner::new(model.clone(), settings);
        let max_context = assigner.largest_context(members);
        let known = Self { model: settings.name.clone(), max_context, ..Self::default() };
        let plan = match assigner.place(members, 0, 0) {
            Ok(plan) => plan,
            Err(error) => return Self { refusal: Some(error.to_string()), ..known },
        };
        let spare = members.0.iter().filter(|(id, _)| plan.seats.iter().all(|seat| seat.member != **id));
        Self {
            fits: true,
            max_context: max_context.max(plan.context),
            context: plan.context,
            slots: plan.limits.slots,
            snapshots: plan.limits.snapshots,
            prefill_rows: plan.limits.rows,
            prefill_tok_s: plan.speed.prefill(),
            decode_tok_s: plan.speed.decode(0),
            decode_tok_s_when_full: plan.speed.decode(plan.context),
            request_seconds: plan.cost,
            spare: spare.map(|(_, member)| member.name.clone()).collect(),
            stages: plan.seats.into_iter().map(|seat| seat.status).collect(),
            reasons: plan.reasons,
            ..known
        }
    }
}
