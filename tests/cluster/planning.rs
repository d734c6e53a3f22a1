//! `tandem plan`, the recipes, and files of options.

use std::process::Command;

use tandem_coordinator::Forecast;

use crate::process::{ONE_CPU, Process, assert_mentions, assert_refused, output, tandem, worker};
use crate::shapes::{MIXTRAL, QWEN_27B, QWEN_35B, Shape};
use crate::tiny::Tiny;

fn forecast(command: &mut Command) -> Forecast {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

/// It must use so many `devices`, and each keep `spare` MiB beyond its reserve.
fn recipe(name: &str, shape: Shape, cards: &str, devices: usize, spare: u64) -> Forecast {
    let (file, options) = (shape.write(), format!("--config deploy/recipes/{name}.toml --assume {cards}"));
    let plan = forecast(&mut tandem(&["plan", file.path().to_str().unwrap()], &options));
    assert!(plan.fits && plan.stages.len() == devices, "{plan:#?}");
    assert!(
        plan.stages.iter().all(|seat| seat.planned_bytes + (spare << 20) <= seat.offered_bytes),
        "{plan:#?}"
    );
    plan
}

#[test]
fn the_27b_has_237_000_tokens_on_two_3090s() {
    let plan = recipe("qwen3.6-27b-two-3090", QWEN_27B, "rtx3090,rtx3090", 2, 2048);
    assert_eq!((plan.context, plan.max_context), (237_000, 262_144));
    assert!(plan.slots >= 4 && plan.snapshots >= 4 && plan.prefill_rows >= 1024);
    // A token's f16 KV is 65,536 bytes, and each rank has half.
    for seat in plan.stages {
        assert_eq!((seat.ranks, seat.layers), (2, 0..64));
        assert!((1.0..1.01).contains(&(seat.kv_bytes as f64 / (237_000.0 * 32_768.0))));
    }
}

#[test]
fn the_27b_has_131_072_tokens_on_one_3090() {
    assert_eq!(recipe("qwen3.6-27b-one-3090", QWEN_27B, "rtx3090", 1, 512).context, 131_072);
}

#[test]
fn the_35b_has_its_whole_context_on_a_gb10() {
    assert_eq!(recipe("qwen3.6-35b-a3b-gb10", QWEN_35B, "gb10", 1, 32_768).context, 262_144);
}

#[test]
fn the_35b_has_65_536_tokens_on_a_radeon_and_its_cpu() {
    let plan = recipe("qwen3.6-35b-a3b-rx6700xt", QWEN_35B, "rx6700xt", 2, 0);
    let card = plan.stages.iter().find(|seat| seat.device.starts_with("wgpu:0")).unwrap();
    assert_eq!(plan.context, 65_536);
    assert!(card.planned_bytes > 10 << 30, "{plan:#?}");
}

#[test]
fn mixtral_fits_three_small_cards() {
    let plan = recipe("mixtral-4070-4070-1070", MIXTRAL, "rtx4070,rtx4070,gtx1070", 3, 0);
    assert_eq!(plan.context, 8192);
    assert!(plan.stages[2].device.contains("rtx4070"), "the head belongs on a fast card");
}

#[test]
fn what_does_not_fit_is_refused_with_what_would() {
    let file = QWEN_27B.write();
    let plan =
        |options: &str| tandem(&["plan", file.path().to_str().unwrap(), "--assume", "rtx3090"], options);
    let (f16, q8) = (forecast(&mut plan("")).max_context, forecast(&mut plan("--kv q8")).max_context);
    assert!((1.9..2.0).contains(&(q8 as f64 / f16 as f64)), "{q8} and {f16}");
    assert_refused(
        &mut plan("--context 237000"),
        &["does not fit", "MiB more", &format!("--context {f16} would")],
    );
    let refused: Forecast =
        serde_json::from_slice(&plan("--context 237000 --json").output().unwrap().stdout).unwrap();
    assert_eq!((refused.fits, refused.max_context), (false, f16));
    assert_mentions(&output(&mut plan("")), &["weights", "KV", "state", "scratch", "reserve", "Predicted"]);
    assert_refused(&mut plan("--split tensor"), &["needs 2 devices"]);
    assert_refused(&mut plan("--ranks 2"), &["--ranks", "--split tensor"]);
}

#[test]
fn a_plan_waits_for_remote_workers() {
    let (tiny, options) = (Tiny::new(), format!("{ONE_CPU} --cluster 127.0.0.1:0 --wait-for 1"));
    let mut plan = Process::start(&mut tandem(&["plan", tiny.path(), "--split", "layers"], &options));
    let _worker = worker(&plan.says("Workers can join at "), "far");
    assert!(plan.exit().success());
}

#[test]
fn a_file_gives_the_options_that_the_command_line_does_not() {
    let tiny = Tiny::new();
    let plan =
        |text: &str, options: &str| tandem(&["plan", "--config", &tiny.write("options.toml", text)], options);
    let text = format!(
        "\u{feff}model = {:?}\r\ndevices = ['cpu', 'cpu']\r\nsplit = 'layers'\r\ncontext = 300\r\nport = 1\r\n",
        tiny.path()
    );
    let settled = |options| {
        let plan = forecast(&mut plan(&text, options));
        (plan.stages.len(), plan.context)
    };
    assert_eq!([settled(""), settled("--context 200 --devices cpu")], [(2, 300), (1, 200)]);
    assert_refused(&mut plan("contxt = 1", ""), &["options.toml", "contxt", "not an option"]);
    assert_refused(&mut plan("context: 1", ""), &["options.toml", "line 1"]);
    assert_refused(&mut plan("[serve]\ncontext = 1", ""), &["serve", "not an option"]);
    assert_refused(&mut plan("json = 1", ""), &["json", "true or false"]);
    let wrong = plan("kv = 'q4'", tiny.path()).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&wrong.stderr), &["options.toml", "q4", "f16, q8"]);
}
