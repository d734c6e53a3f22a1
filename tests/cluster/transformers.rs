//! A real model against transformers. `fixtures/make.py` records the expected values.

use serde::Deserialize;
use serde_json::json;
use tandem_hub::Error;
use tandem_kernels::Cuda;

use crate::process::ONE_CPU;
use crate::server::Server;
use crate::skip;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TOLERANCE: f64 = 0.1;

#[derive(Deserialize)]
struct Case {
    prompt: String,
    prompt_tokens: usize,
    /// The likeliest tokens after the prompt, and after each token of the greedy answer.
    steps: Vec<Vec<(String, f64)>>,
}

fn compare(devices: &str) {
    match tandem_hub::resolve(MODEL) {
        Err(error @ (Error::Unreachable { .. } | Error::Offline { .. } | Error::Refused { .. })) => {
            return skip(error);
        }
        fetched => fetched.unwrap(),
    };
    let server = Server::ready(MODEL, &format!("{devices} --context 2048"));
    let cases: Vec<Case> = serde_json::from_str(include_str!("fixtures/smollm2.json")).unwrap();
    assert_eq!(cases.len(), 20);
    let mut worst = 0f64;
    for Case { prompt, prompt_tokens, steps } in cases {
        let request = json!({"prompt": prompt, "max_tokens": steps.len(), "temperature": 0, "logprobs": 20});
        let answer = server.complete(&request);
        assert_eq!(answer["usage"]["prompt_tokens"], prompt_tokens, "{prompt:?}");
        for (step, likeliest) in steps.iter().enumerate() {
            let found = &answer["choices"][0]["logprobs"]["top_logprobs"][step];
            for (token, expected) in likeliest {
                let error = found[token].as_f64().map_or(f64::INFINITY, |found| (found - expected).abs());
                assert!(
                    error <= TOLERANCE,
                    "{prompt:?}, step {step}: {token:?} should be {expected} in {found}"
                );
                worst = worst.max(error);
            }
        }
    }
    println!("the largest error is {worst:.4}");
    assert!(!server.process.log().contains("WARN"), "a sound model gave a warning");
}

#[test]
fn the_cpu_matches_transformers() {
    compare(ONE_CPU);
}

#[test]
fn cuda_matches_transformers() {
    match Cuda::new(0).map(drop) {
        Ok(()) => compare("--devices cuda:0"),
        Err(error) => skip(error),
    }
}
