//! Whole files: cut short, in parts, or not what they should be.

use std::iter::repeat;

use safetensors::Dtype;
use tandem_model::{Model, ModelSpec};
use tempfile::TempDir;

use crate::checkpoint::{Array, Checkpoint};
use crate::gguf::{self, Gguf, Key, Stored};
use crate::{DOWN, assert_refused};

#[test]
fn every_truncation_of_a_gguf_is_called_one() {
    let bytes = Gguf::llama(2, 2).key("list", Key::Sizes(&[1, 2, 3])).bytes();
    assert!(gguf::open(&bytes).is_ok());
    (0..bytes.len()).for_each(|length| assert_refused(gguf::open(&bytes[..length]), &["truncated"]));
}

#[test]
fn every_truncation_of_a_checkpoint_is_called_one() {
    let checkpoint = Checkpoint::llama(2, 2);
    let bytes = checkpoint.weights();
    assert!(checkpoint.open().is_ok());
    for length in 0..bytes.len() {
        assert_refused(checkpoint.open_with(&bytes[..length]), &["model.safetensors", "truncated"]);
    }
}

#[test]
fn other_files_are_told_from_models() {
    assert_refused(gguf::open(b"<!DOCTYPE html>"), &["not a GGUF file"]);
    assert_refused(gguf::open(b"GGUF\0\0\0\x03"), &["version", "little-endian"]);
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    assert_refused(Checkpoint::llama(2, 2).open_with(pointer), &["git lfs pull"]);
}

#[test]
fn parts_must_all_be_there_and_in_order() {
    let (folder, whole) = (TempDir::new().unwrap(), Gguf::llama(2, 2));
    let path = |number: u32| folder.path().join(format!("m-0000{number}-of-00002.gguf"));
    let write = |number, part: &Gguf, index| {
        let part = part.clone().key("split.no", Key::Size(index)).key("split.count", Key::Size(2));
        std::fs::write(path(number), part.key("split.tensors.count", Key::Size(11)).bytes()).unwrap();
    };
    let mut first = whole.clone();
    let second = Gguf { tensors: first.tensors.split_off(DOWN), ..Gguf::default() };

    write(1, &first, 0);
    assert_refused(Model::open(&path(1)), &["cannot read", "m-00002-of-00002.gguf"]);
    write(2, &second, 0);
    assert_refused(Model::open(&path(1)), &["m-00002-of-00002.gguf", "not part 2 of 2"]);
    write(2, &Gguf::default(), 1);
    assert_refused(Model::open(&path(1)), &["tensors, not 11"]);
    write(2, &whole, 1);
    assert_refused(Model::open(&path(1)), &["two tensors"]);
    write(2, &second, 1);
    assert_refused(Model::open(&path(2)), &["part 2 of 2", "-00001-of-00002.gguf"]);
    assert_eq!(Model::open(&path(1)).unwrap().hash(), whole.open().unwrap().hash());
}

#[test]
fn the_hash_follows_the_weights() {
    let mut file = Gguf::llama(2, 2);
    let before = file.open().unwrap().hash();
    assert_eq!(file.clone().key("general.name", Key::Text("other")).open().unwrap().hash(), before);
    file.tensors.get_mut(DOWN).unwrap().bytes[5] = 1;
    assert_ne!(file.open().unwrap().hash(), before);
}

#[test]
fn tensors_that_need_no_change_are_not_copied() {
    for model in [Gguf::llama(2, 2).open().unwrap(), Checkpoint::llama(2, 2).open().unwrap()] {
        let [first, second] = [DOWN; 2].map(|name| model.tensor(name).unwrap());
        assert_eq!(first.bytes().as_ptr(), second.bytes().as_ptr());
    }
}

#[test]
fn a_head_is_tied_only_if_it_is_the_embedding() {
    let tied = |head| Checkpoint::llama(2, 2).array("lm_head.weight", head).open().unwrap().spec().tied;
    assert!(tied(Array::zeros(Dtype::F16, &[4, 2])));
    assert!(!tied(Array { bytes: vec![1; 16], ..Array::zeros(Dtype::F16, &[4, 2]) }));
    assert!(!tied(Array::floats(&[4, 2], repeat(1.0))));
}

#[test]
fn a_shard_has_a_tied_head_once() {
    let bytes = |model: tandem_model::Model| -> u64 {
        let pieces = tandem_model::Shard::whole(model.spec(), 0..1).pieces();
        pieces.iter().map(|piece| model.piece_bytes(piece)).sum()
    };
    let file = Gguf::llama(2, 2);
    let stored: usize = file.tensors.values().map(|tensor| tensor.bytes.len()).sum();
    assert_eq!(bytes(file.open().unwrap()), stored as u64);
    let untied = file.tensor("output.weight", Stored::zeros(&[2, 4])).open().unwrap();
    let head = untied.tensor(ModelSpec::EMBEDDING).unwrap().bytes().len();
    assert_eq!(bytes(untied), (stored + head) as u64);
}
