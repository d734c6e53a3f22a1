//! Each weight format against its own library, whose results `fixtures/make.py` records.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Value, json};
use tandem_model::{Format, Model, Result};

use crate::checkpoint::{Array, Checkpoint, DOWN_MODULE};
use crate::gguf::{F32, Gguf, Stored};
use crate::{DOWN, assert_refused};

/// Products of three factors round differently in another order.
const TOLERANCE: f32 = 2.0 * f32::EPSILON;

#[derive(Deserialize)]
pub struct Case {
    shape: (usize, usize),
    step: usize,
    settings: Value,
    #[serde(skip)]
    arrays: BTreeMap<String, Array>,
    #[serde(skip)]
    expected: Vec<f32>,
}

impl Case {
    pub fn read(name: &str) -> Self {
        let file =
            std::fs::read(Path::new("tests/model/fixtures").join(format!("{name}.safetensors"))).unwrap();
        let (_, header) = SafeTensors::read_metadata(&file).unwrap();
        let mut case: Self = serde_json::from_str(&header.metadata().as_ref().unwrap()["about"]).unwrap();
        for (kind, view) in SafeTensors::deserialize(&file).unwrap().tensors() {
            case.arrays.insert(
                kind,
                Array { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() },
            );
        }
        let expected = case.arrays.remove("expected").unwrap().bytes;
        case.expected = expected.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        case
    }

    fn gguf(&self) -> Gguf {
        let ((rows, columns), kind) = (self.shape, self.settings.as_u64().unwrap() as u32);
        let bytes = self.arrays["blocks"].bytes.clone();
        Gguf::llama(rows, columns).tensor(DOWN, Stored { kind, sizes: vec![columns, rows], bytes })
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = Checkpoint::llama(self.shape.0, self.shape.1);
        checkpoint.arrays.remove(&format!("{DOWN_MODULE}.weight"));
        checkpoint.config["quantization_config"] = self.settings.clone();
        self.arrays.iter().fold(checkpoint, |checkpoint, (kind, array)| checkpoint.down(kind, array.clone()))
    }

    fn check(&self, name: &str, model: Result<Model>, factor: f32) -> Format {
        let model = model.unwrap_or_else(|error| panic!("{name}: {error}"));
        let tensor = model.tensor(DOWN).unwrap();
        assert_eq!(
            model.piece_bytes(&tandem_model::Piece { name: DOWN.into(), cut: tandem_model::Cut::Whole }),
            tensor.bytes().len() as u64,
            "{name}"
        );
        let found: Vec<_> = tensor.decode().into_iter().step_by(self.step).collect();
        assert_eq!(found.len(), self.expected.len(), "{name}");
        for (found, expected) in found.into_iter().zip(&self.expected) {
            let expected = expected * factor;
            assert!(
                (found - expected).abs() <= TOLERANCE * expected.abs(),
                "{name}: {found}, not {expected}"
            );
        }
        tensor.format()
    }
}

#[test]
fn every_gguf_type_decodes_as_in_gguf_py() {
    for &format in Format::ALL.iter().filter(|&&format| format <= Format::NVFP4) {
        let name = format!("gguf_{format}").to_lowercase();
        let case = Case::read(&name);
        assert_eq!(case.check(&name, case.gguf().open(), 1.0), format);
    }
}

#[test]
fn gguf_nvfp4_is_multiplied_by_its_scale() {
    let (case, name) = (Case::read("gguf_nvfp4"), "blk.0.ffn_down.scale");
    let scale = Stored { kind: F32, sizes: vec![1], bytes: 0.3f32.to_le_bytes().into() };
    case.check(name, case.gguf().tensor(name, scale.clone()).open(), 0.3);
    assert_refused(case.gguf().tensor(name, Stored::zeros(&[2])).open(), &[DOWN, "2 scales for 1"]);
    assert_refused(Case::read("gguf_q4_0").gguf().tensor(name, scale).open(), &[name, "not supported"]);
}

#[test]
fn every_checkpoint_layout_decodes_as_in_its_library() {
    let cases = [
        ("fp8_blocks", Format::FP8),
        ("modelopt_fp8", Format::FP8),
        ("modelopt_nvfp4", Format::NVFP4),
        ("compressed_fp8_blocks", Format::FP8),
        ("compressed_fp8_rows", Format::FP8),
        ("compressed_fp8_tensor", Format::FP8),
        ("compressed_nvfp4", Format::NVFP4),
        ("compressed_int4", Format::INT4_G128),
        ("compressed_int4_zeros", Format::INT4_G32),
        ("compressed_int4_rows", Format::INT4_G128),
        ("gptq", Format::INT4_G128),
        ("gptq_v2", Format::INT4_G64),
        ("awq", Format::INT4_G128),
        ("auto_round_gptq", Format::INT4_G32),
        ("auto_round_gptqmodel", Format::INT4_G128),
        ("auto_round_own", Format::INT4_G128),
        ("auto_round_awq", Format::INT4_G32),
    ];
    for (name, format) in cases {
        let case = Case::read(name);
        assert_eq!(case.check(name, case.checkpoint().open(), 1.0), format, "{name}");
    }
    let covered: BTreeSet<_> = cases.iter().map(|case| case.1).collect();
    assert!(Format::ALL.iter().all(|format| *format < Format::NVFP4 || covered.contains(format)));
}

/// A narrow matrix can have as many rows as blocks in a row.
#[test]
fn fp8_scales_for_rows_and_for_blocks_are_told_apart() {
    const ONE: u8 = 0x38;
    let corners = |shape: &[usize]| {
        let codes = Array { dtype: Dtype::F8_E4M3, shape: vec![2, 256], bytes: vec![ONE; 512] };
        let scales = Array::floats(shape, [2.0, 3.0].into_iter());
        let model =
            Checkpoint::llama(2, 256).down("weight", codes).down("weight_scale", scales).open().unwrap();
        let values = model.tensor(DOWN).unwrap().decode();
        [values[0], values[255], values[256], values[511]]
    };
    assert_eq!(corners(&[2, 1]), [2.0, 2.0, 3.0, 3.0]);
    assert_eq!(corners(&[2]), [2.0, 2.0, 3.0, 3.0]);
    assert_eq!(corners(&[1, 2]), [2.0, 3.0, 2.0, 3.0]);
    assert_eq!(corners(&[1, 1, 2, 1]), [2.0, 3.0, 2.0, 3.0]);
}

#[test]
fn int4_scales_are_rounded_only_as_f16_rounds() {
    let down = |scales: &[f32]| {
        let scales = Array::floats(&[12, 2], scales.iter().copied().cycle());
        Case::read("compressed_int4").checkpoint().down("weight_scale", scales).open()?.tensor(DOWN)
    };
    let (codes, rounded) = (down(&[1.0]).unwrap().decode(), down(&[0.0123]).unwrap().decode());
    assert!(
        codes.iter().zip(rounded).all(|(code, value)| (value - code * 0.0123).abs() <= value.abs() / 2048.0)
    );
    assert!(down(&[0.01, 1e-9]).is_ok(), "a group of next to nothing may round to nothing");
    for scale in [1e-7, 1e5, f32::NAN] {
        assert_refused(down(&[scale]), &["scale", DOWN_MODULE, "f16"]);
    }
}

#[test]
fn gptq_filler_biases_are_dropped_and_real_ones_refused() {
    let with_bias =
        |value| Case::read("gptq").checkpoint().down("bias", Array::floats(&[32], repeat(value))).open();
    assert!(with_bias(0.0).is_ok());
    assert_refused(with_bias(0.5), &["ffn_down.bias", "not supported"]);
}

#[test]
fn scattered_groups_are_refused() {
    let bytes = (0..256).flat_map(|input: i32| (input % 2).to_le_bytes()).collect();
    let order = Array { dtype: Dtype::I32, shape: vec![256], bytes };
    for (name, kind) in [("gptq", "g_idx"), ("compressed_int4", "weight_g_idx")] {
        let model = Case::read(name).checkpoint().down(kind, order.clone()).open().unwrap();
        assert_refused(model.tensor(DOWN), &["act-order", kind]);
    }
}

#[test]
fn other_quantizations_are_refused_by_name() {
    let compressed =
        |weights| json!({"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}});
    for (settings, word) in [
        (json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (json!({"quant_method": "gptq", "desc_act": true}), "desc_act"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (json!({"quant_method": "auto-round"}), "packing"),
        (json!(null), "packing"),
        (json!({"quant_method": "fp8", "weight_block_size": [64, 64]}), "weight_block_size"),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}),
            "transform_config",
        ),
        (compressed(json!({"type": "int", "num_bits": 8})), "num_bits"),
        (compressed(json!({"actorder": "group"})), "actorder"),
    ] {
        let checkpoint = Case::read("gptq").checkpoint().with(json!({"quantization_config": settings}));
        assert_refused(checkpoint.open(), &[word, "not supported"]);
    }
    for (name, kind, dtype, shape, word) in [
        ("gptq", "qzeros", Dtype::I32, [2, 8], "8-bit"),
        ("compressed_int4", "weight_scale", Dtype::F16, [12, 16], "16 groups"),
        ("compressed_int4", "weight_scale", Dtype::F16, [12, 3], "3 groups"),
        ("compressed_nvfp4", "weight_scale", Dtype::U8, [12, 16], "U8"),
        ("modelopt_fp8", "weight", Dtype::F8_E5M2, [12, 256], "F8_E5M2"),
        ("modelopt_fp8", "weight_scale", Dtype::F32, [12, 4], "[12, 4]"),
        ("modelopt_nvfp4", "pre_quant_scale", Dtype::F32, [1, 256], "pre_quant_scale"),
    ] {
        let checkpoint = Case::read(name).checkpoint().down(kind, Array::zeros(dtype, &shape));
        assert_refused(checkpoint.open(), &[word, DOWN_MODULE, "not supported"]);
    }
}
