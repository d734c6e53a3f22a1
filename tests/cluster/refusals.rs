//! Bad files, settings and requests each get an error that names the cause.

use std::net::{TcpListener, UdpSocket};

use serde_json::json;
use tandem_kernels::Cuda;

use crate::process::{ONE_CPU, assert_mentions, assert_refused, output, tandem, worker};
use crate::server::Server;
use crate::skip;
use crate::tiny::{self, Tiny};

const F32: u32 = 0;

/// A GGUF file with one key, and one tensor of 256 four-byte values.
fn gguf(architecture: &str, tensor_type: u32) -> Vec<u8> {
    let (word, size) =
        (|value: u32| value.to_le_bytes().to_vec(), |value: usize| (value as u64).to_le_bytes().to_vec());
    let text = |text: &str| [size(text.len()), text.into()].concat();
    let start = [b"GGUF".into(), word(3), size(1), size(1)].concat();
    let key = [text("general.architecture"), word(8), text(architecture)].concat();
    let tensor = [text("output_norm.weight"), word(1), size(256), word(tensor_type), size(0)].concat();
    let mut file = [start, key, tensor].concat();
    file.resize(file.len().next_multiple_of(32) + 256 * 4, 0);
    file
}

#[track_caller]
fn assert_unreadable(model: &str, words: &[&str]) {
    assert_refused(&mut tandem(&["run", model, "Hello"], ONE_CPU), &[&[model], words].concat());
}

#[test]
fn a_truncated_file() {
    let (tiny, gguf, weights) = (Tiny::new(), gguf("llama", F32), tiny::weights("F32"));
    for length in [0, 40, gguf.len() - 1] {
        assert_unreadable(&tiny.write("cut.gguf", &gguf[..length]), &["truncated"]);
    }
    for length in [0, 40, weights.len() - 1] {
        tiny.write("model.safetensors", &weights[..length]);
        assert_unreadable(tiny.path(), &["model.safetensors", "truncated"]);
    }
}

#[test]
fn an_unknown_architecture() {
    let (tiny, words) = (Tiny::new(), ["abacus", "not supported", "llama"]);
    assert_unreadable(&tiny.write("other.gguf", gguf("abacus", F32)), &words);
    let config = std::fs::read_to_string(tiny.file("config.json")).unwrap();
    tiny.write("config.json", config.replace("llama", "abacus"));
    assert_unreadable(tiny.path(), &words);
}

#[test]
fn an_unknown_weight_type() {
    let tiny = Tiny::new();
    let file = tiny.write("other.gguf", gguf("llama", 999));
    assert_unreadable(&file, &["999", "output_norm.weight", "not supported", "Q4_K"]);
    tiny.write("model.safetensors", tiny::weights("U32"));
    assert_unreadable(tiny.path(), &["U32", "not supported", "BF16"]);
}

#[test]
fn a_prompt_longer_than_the_context() {
    let (tiny, options) = (Tiny::new(), format!("{ONE_CPU} --context 100"));
    let (prompt, words) = ("x".repeat(150), ["150 tokens", "holds 100", "--context"]);
    assert_refused(&mut tandem(&["run", tiny.path(), &prompt], &options), &words);

    let server = Server::ready(tiny.path(), &options);
    for stream in [false, true] {
        let (status, answer) = server.try_complete(&json!({"prompt": prompt, "stream": stream}));
        assert_eq!((status, &answer["error"]["code"]), (400, &json!("context_length_exceeded")));
        assert_mentions(answer["error"]["message"].as_str().unwrap(), &words);
    }
    let full = server.complete(&json!({"prompt": prompt[..95]}));
    assert_eq!(full["usage"]["total_tokens"], 100);
    assert_eq!(full["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_wrong_or_missing_token() {
    let tiny = Tiny::new();
    let mut server = Server::start(tiny.path(), "--devices none --cluster 127.0.0.1:0 --context 256");
    let entrance = server.entrance();
    let join = || tandem(&["worker", "--join", &entrance], ONE_CPU);
    let other = tiny.write("token", output(&mut tandem(&["token"], "")));
    assert_refused(join().args(["--token-file", &other]), &[&entrance, "different join token"]);
    assert_refused(join().env("TANDEM_TOKEN", "secret"), &["TANDEM_TOKEN", "64 hexadecimal digits"]);
    assert_refused(join().env_remove("TANDEM_TOKEN"), &["needs a join token"]);
    assert_eq!(server.get("/health").0, 503);

    let _worker = worker(&entrance, "trusted");
    server.await_health();
}

#[test]
fn a_missing_cuda_library() {
    if Cuda::count().is_ok() {
        return skip("this machine has NVIDIA's driver");
    }
    let tiny = Tiny::new();
    assert_refused(
        &mut tandem(&["run", tiny.path(), "Hello"], "--devices cuda:0"),
        &["cuda:0", "NVIDIA's driver"],
    );
}

#[test]
fn a_port_in_use() {
    let tiny = Tiny::new();
    let serve = |options: &str| tandem(&["serve", tiny.path()], &format!("{ONE_CPU} {options}"));
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (tcp, udp) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
    assert_refused(&mut serve(&format!("--port {}", tcp.port())), &[&tcp.to_string(), "--port", "in use"]);
    for taken in [tcp.to_string(), udp.to_string()] {
        assert_refused(&mut serve(&format!("--port 0 --cluster {taken}")), &[&taken, "--cluster", "in use"]);
    }
}

#[test]
fn a_model_that_does_not_fit() {
    let tiny = Tiny::new();
    let run = |options: &str| {
        tandem(&["run", tiny.path(), "Hello"], &format!("{ONE_CPU} --max-tokens 1 {options}"))
    };
    assert_refused(&mut run("--memory 1MiB"), &["does not fit", "offer 1 MiB", "add a device"]);
    assert_refused(
        &mut run("--memory 16MiB --context 65536"),
        &["does not fit", "offer 16 MiB", "would fit"],
    );
    assert_refused(&mut run("--memory 1000TiB"), &["--memory", "free"]);
}
