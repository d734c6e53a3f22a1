//! What Tandem would not compute exactly, it refuses by name.

use safetensors::Dtype;
use serde_json::json;

use crate::checkpoint::{Array, Checkpoint};
use crate::gguf::{Gguf, Key, NVFP4, Stored};
use crate::{DOWN, assert_refused};

#[test]
fn unknown_architectures_and_types() {
    assert_refused(Gguf::llama(2, 2).renamed("gemma3").open(), &["gemma3", "not supported", "qwen35moe"]);
    let gemma = Checkpoint::llama(2, 2).with(json!({"model_type": "gemma3", "hidden_size": null}));
    assert_refused(gemma.open(), &["gemma3", "not supported", "qwen3_5_moe"]);
    let typed = |kind| Gguf::llama(2, 64).tensor(DOWN, Stored { kind, ..Stored::zeros(&[64, 2]) }).open();
    assert_refused(typed(19), &["IQ1_S", DOWN, "not supported", "IQ2_XXS"]);
    assert_refused(typed(4), &["number 4", DOWN, "not supported"]);
    assert_refused(typed(NVFP4), &["NVFP4", DOWN, "blocks of 128"]);
    let unscaled = Checkpoint::llama(2, 128).down("weight", Array::zeros(Dtype::F8_E4M3, &[2, 128]));
    assert_refused(unscaled.open(), &["F8_E4M3", "down_proj.weight", "scales"]);
}

#[test]
fn tensors_that_are_missing_spare_or_misshapen() {
    let mut file = Gguf::llama(2, 4);
    let with = |name, sizes: &[usize]| file.clone().tensor(name, Stored::zeros(sizes)).open();
    assert_refused(with(DOWN, &[2, 4]), &[DOWN, "(4, 2)", "(2, 4)"]);
    assert_refused(with("blk.0.attn_output.bias", &[2]), &["attn_output.bias", "not supported"]);
    assert_refused(with("blk.1.attn_norm.weight", &[2]), &["blk.1.attn_norm.weight", "not supported"]);
    assert_refused(with("blk.0.post_attention_norm.weight", &[2]), &["two tensors", "ffn_norm"]);
    assert_refused(with("rope_freqs.weight", &[3]), &["rope_freqs.weight", "(1, 8)"]);
    file.tensors.remove(DOWN);
    assert_refused(file.open(), &[DOWN, "missing"]);
    let sinks =
        Checkpoint::llama(2, 2).array("model.layers.0.self_attn.sinks", Array::zeros(Dtype::F32, &[1]));
    assert_refused(sinks.open(), &["self_attn.sinks", "not supported"]);
}

#[test]
fn gguf_keys_that_change_the_arithmetic() {
    for (architecture, key, value) in [
        ("llama", "attention.sliding_window", Key::Size(32)),
        ("llama", "attention.value_length", Key::Size(32)),
        ("llama", "attention.causal", Key::Bool(false)),
        ("llama", "attn_logit_softcapping", Key::Float(30.0)),
        ("llama", "logit_scale", Key::Float(2.0)),
        ("llama", "rope.dimension_count", Key::Size(8)),
        ("llama", "rope.scaling.yarn_log_multiplier", Key::Float(0.1)),
        ("qwen2", "expert_count", Key::Size(4)),
        ("qwen3moe", "expert_weights_norm", Key::Bool(false)),
        ("qwen3moe", "expert_weights_scale", Key::Float(2.5)),
        ("qwen3moe", "expert_gating_func", Key::Size(2)),
        ("granite", "rope.scaling.finetuned", Key::Bool(false)),
        ("granitemoe", "expert_shared_feed_forward_length", Key::Size(32)),
    ] {
        let key = format!("{architecture}.{key}");
        assert_refused(
            Gguf::llama(2, 2).renamed(architecture).key(&key, value).open(),
            &[&key, "not supported"],
        );
    }
    let longrope = Gguf::llama(2, 2).key("llama.rope.scaling.type", Key::Text("longrope"));
    assert_refused(longrope.open(), &["longrope", "not supported"]);
}

#[test]
fn config_fields_that_change_the_arithmetic() {
    let rope = |settings| json!({"rope_scaling": settings});
    for (fields, word) in [
        (
            json!({"model_type": "mistral", "sliding_window": 32, "use_sliding_window": false}),
            "sliding_window = 32",
        ),
        (json!({"model_type": "mistral", "max_position_embeddings": 8192}), "sliding_window = 4096"),
        (json!({"model_type": "mixtral", "sliding_window": 32}), "sliding_window = 32"),
        (json!({"model_type": "qwen2", "sliding_window": 32, "use_sliding_window": true}), "sliding_window"),
        (json!({"layer_types": ["sliding_attention"]}), "sliding_attention"),
        (json!({"layer_types": ["linear_attention"]}), "linear_attention"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"model_type": "qwen3_moe"}), "norm_topk_prob = false"),
        (json!({"mlp_only_layers": [0]}), "mlp_only_layers"),
        (json!({"decoder_sparse_step": 2}), "decoder_sparse_step"),
        (json!({"model_type": "qwen3_5", "text_config": {"attn_output_gate": false}}), "attn_output_gate"),
        (json!({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}), "output_gate_type"),
        (json!({"model_type": "qwen3_5_text", "linear_value_head_dim": 64}), "DeltaNet head size 64"),
        (json!({"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 3}), "convolution length 3"),
        (rope(json!({"rope_type": "dynamic", "factor": 2})), "dynamic"),
        (rope(json!({"rope_type": "yarn", "factor": 2, "mscale": 0.7})), "mscale"),
    ] {
        assert_refused(Checkpoint::llama(2, 2).with(fields).open(), &["config.json", word, "not supported"]);
    }
    let unused_window = json!({"model_type": "qwen2", "sliding_window": 32, "use_sliding_window": false});
    assert!(Checkpoint::llama(2, 2).with(unused_window).open().is_ok());
}

#[test]
fn sizes_that_a_backend_could_not_take() {
    let experts = |count: usize, used: usize, width: usize| json!({"num_local_experts": count, "num_experts_per_tok": used, "intermediate_size": width});
    let hybrid =
        json!({"model_type": "qwen3_5_text", "linear_num_key_heads": 2, "linear_num_value_heads": 3});
    for (hidden, fields, word) in [
        (32, json!({"head_dim": 24}), "head size, 24,"),
        (32, json!({"head_dim": 512}), "head size, 512,"),
        (32, json!({"num_attention_heads": 3, "num_key_value_heads": 2}), "3 heads cannot share 2"),
        (32, json!({"num_key_value_heads": 0}), "cannot share 0"),
        (32, json!({"num_hidden_layers": 1u64 << 40}), "layer count"),
        (32, json!({"vocab_size": 0}), "vocabulary size"),
        (32, json!({"rms_norm_eps": -1}), "epsilon"),
        (32, json!({"rope_theta": -1}), "rope"),
        (32, json!({"model_type": "granite", "logits_scaling": 0}), "logit scale"),
        (32, hybrid, "3 heads cannot share 2 DeltaNet"),
        (32, experts(2048, 2, 32), "expert count is 2048"),
        (32, experts(64, 17, 32), "each token is 17"),
        (32, experts(2, 3, 32), "each token is 3"),
        (32, experts(2, 1, 48), "expert width, 48,"),
        (48, experts(2, 1, 32), "experts, 48,"),
    ] {
        assert_refused(Checkpoint::llama(hidden, 32).with(fields).open(), &[word]);
    }
}
