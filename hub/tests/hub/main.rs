//! Names, choices of files, the cache and broken downloads, against a hub on loopback.

mod mock;

use std::fs;
use std::path::PathBuf;

use mock::{COMMIT, Mock};
use tandem_hub::{Error, Hub, display_name, resolve};

const GGUF: &str = "m-Q4_K_M.gguf";

fn contents(result: Result<PathBuf, Error>) -> String {
    fs::read_to_string(result.unwrap()).unwrap()
}

#[track_caller]
fn assert_says(result: Result<PathBuf, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn a_path_is_never_asked_of_the_hub() {
    assert_eq!(resolve("src/lib.rs").unwrap(), PathBuf::from("src/lib.rs"));
    let mock = Mock::new(&[]);
    for path in
        ["", "model", "m.gguf", "./a", "../a", "/a/b", "~/a", "a/b/c", "a/m.gguf", "src/model", "a b/c"]
    {
        assert_says(mock.hub.fetch(path), "no such file");
    }
    assert_eq!(mock.repo().requests, 0);
}

#[test]
fn display_names_are_short() {
    let names = ["/a/m-Q8_0.gguf", "a/Model-1.7B/", "owner/repo", "owner/repo:Q8_0", "."].map(display_name);
    assert_eq!(names, ["m-Q8_0", "Model-1.7B", "repo", "repo:Q8_0", "hub"]);
}

#[test]
fn a_checkpoint_comes_with_only_what_is_needed_and_opens_again_without_the_network() {
    let index = "model.safetensors.index.json";
    let needed =
        ["config.json", "tokenizer.json", "chat_template.jinja", index, "a.safetensors", "b.safetensors"];
    let others = ["README.md", "consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin", GGUF];
    let mock = Mock::new(&[&needed[..], &others].concat());
    let map = r#"{"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}"#;
    mock.repo().files.insert(index.into(), format!("\u{feff}{map}\r\n"));

    let folder = mock.hub.fetch("owner/repo").unwrap();
    assert_eq!(folder, mock.hub.cache.join("models--owner--repo/snapshots").join(COMMIT));
    assert_eq!(mock.repo().sent, needed.map(|path| (path.into(), 0)));
    assert_eq!(fs::read_to_string(folder.join("b.safetensors")).unwrap(), "b.safetensors");

    mock.repo().requests = 0;
    assert_eq!(mock.hub.fetch("owner/repo").unwrap(), folder);
    assert_eq!(mock.repo().requests, 0);

    fs::remove_file(folder.join("b.safetensors").canonicalize().unwrap()).unwrap();
    assert_says(Hub { offline: true, ..mock.hub.clone() }.fetch("owner/repo"), "HF_HUB_OFFLINE");
    assert!(mock.hub.fetch("owner/repo").unwrap().join("b.safetensors").exists());
    assert_eq!(mock.repo().sent.len(), needed.len() + 1);
}

#[test]
fn a_checkpoint_that_another_tool_fetched_in_part_is_completed_if_the_hub_is_there() {
    let mock = Mock::new(&["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]);
    let folder = mock.hub.fetch("owner/repo").unwrap();
    let settings = folder.join("tokenizer_config.json");
    fs::remove_file(&settings).unwrap();

    assert_eq!(Hub { offline: true, ..mock.hub.clone() }.fetch("owner/repo").unwrap(), folder);
    assert!(!settings.exists());
    assert_eq!(mock.hub.fetch("owner/repo").unwrap(), folder);
    assert!(settings.exists());
}

#[test]
fn a_tag_picks_exactly_its_gguf() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let whole = [GGUF, "m-UD-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-BF16.gguf", "my m.f16.gguf", "m_q4_0.gguf"];
    let others = ["mmproj-m-F16.gguf", "mtp-m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00001.gguf"];
    let mock = Mock::new(&[&parts[..], &whole, &others].concat());
    for (tag, path) in ["q4_k_m", "UD-Q4_K_M", "IQ4_XS", "bf16", "F16", "Q4_0"].iter().zip(whole) {
        assert_eq!(contents(mock.hub.fetch(&format!("owner/repo:{tag}"))), path);
    }
    assert!(mock.hub.fetch("owner/repo:Q8_0").unwrap().with_file_name("m-Q8_0-00002-of-00002.gguf").exists());
    let listed = "has no Q4_K file; it has BF16, F16, IQ4_XS, Q4_0, Q4_K_M, Q8_0, UD-Q4_K_M";
    assert_says(mock.hub.fetch("owner/repo:Q4_K"), listed);

    mock.repo().requests = 0;
    assert_eq!(contents(mock.hub.fetch("owner/repo")), GGUF);
    assert_eq!(mock.repo().requests, 0);
}

#[test]
fn a_cached_gguf_does_not_stand_in_for_the_checkpoint_beside_it() {
    let mock = Mock::new(&[GGUF, "config.json", "tokenizer.json", "model.safetensors"]);
    assert_eq!(contents(mock.hub.fetch("owner/repo:Q4_K_M")), GGUF);
    assert!(mock.hub.fetch("owner/repo").unwrap().join("model.safetensors").exists());
}

#[test]
fn a_repository_that_does_not_fit_says_why() {
    for (paths, model, cause) in [
        (&["pytorch_model.bin", "../m-Q4_K_M.gguf"][..], "owner/repo", "neither safetensors nor GGUF"),
        (&["config.json", "model.safetensors"], "owner/repo", "has no tokenizer.json"),
        (&["model.safetensors"], "owner/repo:Q8_0", "has no GGUF files"),
        (&["m-Q8_0-00001-of-00002.gguf"], "owner/repo:Q8_0", "has no m-Q8_0-00002-of-00002.gguf"),
        (&[], "owner/other", "refused owner/other (HTTP 404)"),
    ] {
        assert_says(Mock::new(paths).hub.fetch(model), cause);
    }
    let mock = Mock::new(&["a-Q8_0.gguf", "b-Q8_0.gguf"]);
    assert_says(mock.hub.fetch("owner/repo:Q8_0"), "a-Q8_0, b-Q8_0");
    assert_eq!(contents(mock.hub.fetch("owner/repo:b-Q8_0")), "b-Q8_0.gguf");
}

#[test]
fn a_gated_model_needs_the_token() {
    let mock = Mock::new(&[GGUF]);
    mock.repo().token = Some("secret");
    assert_says(mock.hub.fetch("owner/repo"), "HF_TOKEN");
    assert_eq!(contents(Hub { token: Some("secret".into()), ..mock.hub.clone() }.fetch("owner/repo")), GGUF);
}

#[test]
fn a_broken_download_resumes_or_starts_again() {
    for (ignore_ranges, offset) in [(false, 5), (true, 0)] {
        let mock = Mock::new(&[GGUF]);
        mock.repo().cut = Some(5);
        assert_says(mock.hub.fetch("owner/repo"), "broke off");
        mock.repo().cut = None;
        mock.repo().ignore_ranges = ignore_ranges;
        assert_eq!(contents(mock.hub.fetch("owner/repo")), GGUF);
        assert_eq!(mock.repo().sent[1], (GGUF.into(), offset));
    }
}

#[test]
fn a_damaged_download_is_not_kept() {
    let mock = Mock::new(&[GGUF]);
    mock.repo().damage = true;
    assert_says(mock.hub.fetch("owner/repo"), "damaged");
    mock.repo().damage = false;
    assert_eq!(contents(mock.hub.fetch("owner/repo")), GGUF);
}

#[test]
fn downloads_at_the_same_time_fetch_a_file_once() {
    let mock = Mock::new(&[GGUF]);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(contents(mock.hub.fetch("owner/repo")), GGUF));
        }
    });
    assert_eq!(mock.repo().sent.len(), 1);
}
