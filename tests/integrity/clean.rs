//! Right answers must raise no alarm.

use std::sync::Arc;

use tandem_api::{Prompt, Text};
use tandem_coordinator::{Request, Settings};
use tandem_kernels::Device;
use tandem_model::Model;
use tandem_step::{KvType, Sampling, Verify};

use crate::cluster::{Cluster, request, settings};
use crate::models;

/// Generates at least `tokens`, from prompts of up to `depth`, and reports how near the audits came to failing.
fn serve(device: Device, name: &str, model: &Arc<Model>, settings: Settings, tokens: usize, depth: usize) {
    let settings = Settings { context: Some(depth + 1024), extra_pages: 128, local_workers: 1, ..settings };
    let (kv, text) = (settings.kv, Text::open(model).ok());
    let prose =
        [include_str!("../../README.md"), include_str!("../../LICENSE-APACHE"), include_str!("saboteur.rs")];
    let prose = text.map(|text| text.tokenize(&Prompt::Text(prose.concat())).unwrap());
    let (cluster, mut made) = (Cluster::with(device, model, settings, None), 0);
    let samplings = [
        Sampling::GREEDY,
        Sampling { temperature: 0.8, top_p: 0.9, logprobs: Some(20), ..Sampling::GREEDY },
        Sampling { temperature: 1.5, top_k: 50, min_p: 0.02, ..Sampling::GREEDY },
    ];
    for round in 0.. {
        let ask = |index: usize| {
            let seed = 16 * round + index;
            let length = if round == 1 && index == 0 { depth } else { 1 + seed * 37 % 150 };
            let mut asked = request(seed, length, (tokens / 32).min(250) + index);
            if let Some(prose) = &prose {
                asked.prompt = prose.iter().cycle().skip(seed * 997).take(length).copied().collect();
            }
            // One prompt in seven is a single token over and over, which many models answer in kind.
            if seed % 7 == 5 {
                asked.prompt = vec![asked.prompt[0]; length];
            }
            Request { sampling: Sampling { seed: seed as u64, ..samplings[seed % 3] }, ..asked }
        };
        let answers = cluster.ask_together((0..[1, 3, 16, 7, 13][round % 5]).map(ask).collect());
        assert_eq!(cluster.incidents(), [], "{name}");
        made += answers.into_iter().map(|answer| answer.unwrap().len()).sum::<usize>();
        if made >= tokens {
            break;
        }
    }
    let standings = cluster.histories[0].standings();
    let audits: u64 = standings.values().map(|standing| standing.audits).sum();
    let sharp: u64 = standings.values().map(|standing| standing.sharp_audits).sum();
    let (nearest, worst) = standings.iter().max_by(|a, b| a.1.worst.total_cmp(&b.1.worst)).unwrap();
    let (tokens, worst) = (format!("{made} tokens to depth {depth} with {kv:?} KV"), 100.0 * worst.worst);
    crate::note(format!(
        "{device}, {name}: {tokens}; {sharp} of {audits} audits sharp; {worst:.0}% of tolerance in {nearest}"
    ));
    standings.iter().for_each(|(kernel, standing)| println!("    {kernel}: {standing:?}"));
}

fn serve_noise(device: Device, tokens: usize, depth: usize) {
    let models =
        [("hybrid", models::hybrid(false)), ("experts", models::hybrid(true)), ("FP8", models::fp8())];
    for ((name, model), kv) in models.iter().zip([KvType::F16, KvType::Q8, KvType::F16]) {
        serve(
            device,
            name,
            model,
            Settings { kv, speculate: true, ..settings(Verify::Standard) },
            tokens / 3 + 1,
            depth,
        );
    }
}

pub fn clean_answers_raise_no_alarm(device: Device) {
    serve_noise(device, 3000, 1000);
    serve(device, "experts, in full", &models::hybrid(true), settings(Verify::Full), 64, 100);
}

/// `TANDEM_TEST_MODELS` may list models to use in place of noise, each as `path,tokens,depth,f16|q8`, between spaces.
pub fn a_hundred_thousand_clean_tokens_raise_no_alarm(device: Device) {
    let Ok(list) = std::env::var("TANDEM_TEST_MODELS") else { return serve_noise(device, 100_000, 30_000) };
    let device =
        if let Device::Cpu { .. } = device { Device::Cpu { threads: Device::cores() } } else { device };
    for entry in list.split_whitespace() {
        let [path, tokens, depth, kv] = entry.split(',').collect::<Vec<_>>()[..] else {
            panic!("{entry} lacks a part")
        };
        let kv = if kv == "q8" { KvType::Q8 } else { KvType::F16 };
        let model = Arc::new(Model::open(path.as_ref()).unwrap());
        let settings = Settings { kv, speculate: true, ..settings(Verify::Standard) };
        serve(device, path, &model, settings, tokens.parse().unwrap(), depth.parse().unwrap());
    }
}
