//! Why a plan is as it is, in words.

use super::group::Sharing;
use super::pipeline::{ANSWER, PROMPT};
use super::search::{LEAST_SAVING, WORTHWHILE};
use super::{Plan, Planner, Split, Stage};

/// Spare workers beyond so many are only counted.
const MOST_SPARES: usize = 8;

fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

impl Planner<'_> {
    pub fn reasons(&self, plan: &Plan) -> Vec<String> {
        let order: Vec<_> = plan.stages.iter().map(|stage| stage.group.devices.clone()).collect();
        let used = order.concat();
        let mut reasons = Vec::from_iter((used.len() > 1).then(|| self.why_several(plan, &used)));
        reasons.extend(plan.stages.iter().filter_map(|stage| self.why_ranks(stage)));
        if let [.., last] = &plan.stages[1..] {
            let name = self.names(&last.group.devices);
            reasons.push(format!(
                "The layers are cut where a request is quickest, and the output head is on {name}."
            ));
        }
        if self.settings.split == Split::Auto && used.len() == order.len() {
            reasons.extend(self.why_no_ranks());
        }
        let spares = Vec::from_iter((0..self.devices.len()).filter(|device| !used.contains(device)));
        reasons.extend(spares.iter().take(MOST_SPARES).map(|&spare| self.why_spare(plan, &order, spare)));
        if spares.len() > MOST_SPARES {
            reasons.push(format!("{} more workers are spare.", spares.len() - MOST_SPARES));
        }
        reasons
    }

    fn names(&self, devices: &[usize]) -> String {
        let names: Vec<_> = devices.iter().map(|&device| self.devices[device].name.as_str()).collect();
        match names.split_last() {
            Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
            _ => names.concat(),
        }
    }

    fn seconds(&self, order: &[Vec<usize>]) -> Option<f64> {
        Some(self.fitted(order, self.demand())?.plan()?.speed.request_seconds())
    }

    fn why_several(&self, plan: &Plan, used: &[usize]) -> String {
        let alone =
            (0..self.devices.len()).filter_map(|device| Some((self.seconds(&[vec![device]])?, device)));
        let cause = if self.settings.split == Split::Auto { "" } else { ", as --split asks" };
        let time = duration(plan.speed.request_seconds());
        let other = alone.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(
            "No device holds the model and the context alone.".into(),
            |(seconds, device)| {
                format!("On {} alone it would take {}.", self.names(&[device]), duration(seconds))
            },
        );
        format!(
            "{} devices are used{cause}: a prompt of {PROMPT} tokens with an answer of {ANSWER} should take {time}. {other}",
            used.len()
        )
    }

    fn why_ranks(&self, Stage { group, layers }: &Stage) -> Option<String> {
        let ranks = Some(&group.devices).filter(|ranks| ranks.len() > 1)?;
        let (sums, each) = (group.parts.sums(layers), duration(self.sum_seconds(ranks)));
        let sums = format!("A token needs {sums} sums between them, of {each} each.");
        let by = match group.sharing {
            Sharing::Experts(count) => {
                let (card, cpu) = (self.names(&ranks[..1]), self.names(&ranks[1..]));
                return Some(format!(
                    "The experts of {count} layers do not fit {card}, and run on {cpu}. {sums}"
                ));
            }
            Sharing::BySpeed => "their speeds",
            Sharing::Between => "their speeds and their memory",
            Sharing::ByMemory => "their memory",
        };
        Some(format!(
            "{} share each of layers {}-{}, in proportion to {by}. {sums}",
            self.names(ranks),
            layers.start,
            layers.end - 1,
        ))
    }

    /// For the two fastest devices.
    fn why_no_ranks(&self) -> Option<String> {
        let mut all = Vec::from_iter(0..self.devices.len());
        all.sort_by(|&a, &b| self.devices[b].bandwidth.total_cmp(&self.devices[a].bandwidth));
        let pair = all.get(..2)?;
        let ([alone, _], [shared, sums]) = (self.tensor_seconds(&pair[..1]), self.tensor_seconds(pair));
        let cause = if self.devices[pair[0]].backend != self.devices[pair[1]].backend {
            "they are different kinds of device".into()
        } else if alone - shared < sums + LEAST_SAVING {
            let saved = duration((alone - shared).max(0.0));
            format!("it would save only {saved} a token, and its sums would take {}", duration(sums))
        } else {
            self.seconds(&[pair.into()]).map_or("the model would not fit them".into(), |seconds| {
                format!("with its sums over prompts, a request would take {}", duration(seconds))
            })
        };
        Some(format!("{} do not share layers by a tensor split: {cause}.", self.names(pair)))
    }

    fn why_spare(&self, plan: &Plan, order: &[Vec<usize>], spare: usize) -> String {
        let with_it = [order, &[vec![spare]]].concat();
        let cause = match self.seconds(&with_it).map(|seconds| seconds / plan.speed.request_seconds()) {
            _ if self.strangers(&with_it.concat()).is_some() => "not all the others can reach it".into(),
            None => "as one more stage it would have no layer that fits".into(),
            Some(ratio) if ratio * WORTHWHILE > 1.0 => {
                format!("as one more stage it would make a request {:.0}% slower", 100.0 * (ratio - 1.0))
            }
            Some(_) => "as one more stage it would gain too little".into(),
        };
        format!("{} is spare: {cause}.", self.names(&[spare]))
    }
}
