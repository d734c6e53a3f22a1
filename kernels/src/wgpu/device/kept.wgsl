// Some heads of a cache or of a state, from `a.first_head` on. Each page or slot has `a.heads` records in a row.

@group(1) @binding(0) var<storage, read_write> kept: array<u32>;
@group(1) @binding(1) var<storage, read_write> kept_quads: array<vec4u>;

// `head` is counted from the first that is here.
fn record_start(page_or_slot: u32, head: u32) -> u32 {
    return (page_or_slot * a.heads + head) * a.record;
}
