// A workgroup copies one head's record, with its checksum.

fn run() {
    for (var quad = thread; quad < a.record / 4; quad += THREADS) {
        kept_quads[record_start(a.target_slot, block.x) / 4 + quad] =
            kept_quads[record_start(a.source_slot, block.x) / 4 + quad];
    }
}
