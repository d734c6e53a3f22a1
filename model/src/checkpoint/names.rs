//! From the names of PyTorch modules to GGUF's.

use std::collections::BTreeMap;

use super::files::{Arrays, Module};
use crate::Layer;

/// The vision tower.
const UNUSED_PREFIXES: &[&str] = &["model.visual.", "visual."];

/// What follows from the config or from other tensors, and the scales for engines that quantize activations
/// or the cache.
const UNUSED_KINDS: &[&str] = &[
    "inv_freq",
    "weight_shape",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "q_scale",
    "k_scale",
    "v_scale",
];

/// Fused experts are parameters of one module, and here each counts as the weight of its own.
const FUSED: &[&str] = &[".experts.gate_up_proj", ".experts.down_proj"];

const MODULES: &[(&str, &str)] =
    &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];

/// Of the multi-token prediction head, beside its layer.
const DRAFTER_MODULES: &[(&str, &str)] = &[
    ("pre_fc_norm_embedding", "nextn.enorm"),
    ("pre_fc_norm_hidden", "nextn.hnorm"),
    ("fc", "nextn.eh_proj"),
    ("norm", "nextn.shared_head_norm"),
];

/// `block_sparse_moe` is read as `mlp`.
const LAYER_MODULES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn", "ssm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.router.layer", "ffn_gate_inp"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.input_linear", "ffn_gate_up_exps"),
    ("mlp.output_linear", "ffn_down_exps"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

const EXPERT_MODULES: &[(&str, &str)] = &[
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("w1", "ffn_gate"),
    ("w3", "ffn_up"),
    ("w2", "ffn_down"),
];

/// Takes out the multi-token prediction head.
pub(super) fn take_drafter(arrays: &mut Arrays) -> Arrays {
    arrays.extract_if(.., |name, _| name.starts_with("mtp.") || name.starts_with("model.mtp.")).collect()
}

/// Names the head's tensors as those of layer `index`.
pub(super) fn as_layer(drafter: Arrays, index: usize) -> Arrays {
    let own =
        |name: &str| name.trim_start_matches("model.").trim_start_matches("mtp.").replace("layers.0.", "");
    drafter.into_iter().map(|(name, array)| (format!("layers.{index}.{}", own(&name)), array)).collect()
}

/// The tensors that a text model needs, by module.
pub(super) fn modules(arrays: Arrays) -> BTreeMap<String, Module> {
    let mut modules = BTreeMap::<_, Module>::new();
    for (name, array) in arrays {
        let fused = FUSED.iter().any(|suffix| name.ends_with(suffix)).then_some((name.as_str(), "weight"));
        let (path, kind) = fused.or(name.rsplit_once('.')).unwrap_or(("", &name));
        if !UNUSED_KINDS.contains(&kind) && !UNUSED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            modules.entry(path.to_owned()).or_default().0.insert(kind.into(), array);
        }
    }
    modules
}

pub(super) fn canonical(path: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|entry| entry.0 == module).map(|entry| entry.1)
    };
    let path = ["model.language_model.", "model.", ""].iter().find_map(|root| path.strip_prefix(root))?;
    let Some(layer) = path.strip_prefix("layers.") else {
        return find(MODULES, path).map(String::from);
    };
    let (index, module) = layer.split_once('.')?;
    let module = module.replace("block_sparse_moe.", "mlp.");
    let part = match module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
        Some((expert, module)) => format!("{}.{expert}", find(EXPERT_MODULES, module)?),
        None => find(LAYER_MODULES, &module).or(find(DRAFTER_MODULES, &module))?.into(),
    };
    Some(Layer::tensor_name(index.parse().ok()?, &part))
}
