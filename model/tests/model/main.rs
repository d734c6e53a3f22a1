//! Files in, tensors or errors out. The root package's `families` tests run what comes out.

mod checkpoint;
mod containers;
mod formats;
mod fuzz;
mod gguf;
mod refusals;

use tandem_model::Result;

/// A Llama of one layer and one head: each tensor's name in GGUF and in a checkpoint, its rows and columns.
fn llama(hidden: usize, width: usize) -> Vec<(String, String, usize, usize)> {
    let ends = [("token_embd", "embed_tokens", 4, hidden), ("output_norm", "norm", 1, hidden)];
    let layer = [
        ("attn_norm", "input_layernorm", 1, hidden),
        ("attn_q", "self_attn.q_proj", HEAD_DIM, hidden),
        ("attn_k", "self_attn.k_proj", HEAD_DIM, hidden),
        ("attn_v", "self_attn.v_proj", HEAD_DIM, hidden),
        ("attn_output", "self_attn.o_proj", hidden, HEAD_DIM),
        ("ffn_norm", "post_attention_layernorm", 1, hidden),
        ("ffn_gate", "mlp.gate_proj", width, hidden),
        ("ffn_up", "mlp.up_proj", width, hidden),
        ("ffn_down", "mlp.down_proj", hidden, width),
    ];
    let tensors = ends.map(|tensor| ("", "", tensor)).into_iter();
    (tensors.chain(layer.map(|tensor| ("blk.0.", "layers.0.", tensor))))
        .map(|(block, layer, (part, module, rows, columns))| {
            (format!("{block}{part}.weight"), format!("model.{layer}{module}.weight"), rows, columns)
        })
        .collect()
}

const HEAD_DIM: usize = 16;
/// The matrix that tests put other formats in.
const DOWN: &str = "blk.0.ffn_down.weight";

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("nothing was refused with {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
