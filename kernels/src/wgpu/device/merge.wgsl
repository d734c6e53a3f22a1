// Joins the parts of attention, and gates the result. A thread has 16 elements of one head.

fn run() {
    let index = block.y * THREADS + thread;
    if 16 * index >= a.width {
        return;
    }
    let first = a.parts + (block.x * a.width + 16 * index) / a.size * a.splits * (a.size + 4);
    let end = first + min(row_at(block.x).position / PAGE + 1, a.splits) * (a.size + 4);
    var most = LOWEST;
    for (var part = first; part < end; part += a.size + 4) {
        most = max(most, load(part + a.size));
    }
    var sums: mat4x4f;
    var total = 0.0;
    for (var part = first; part < end; part += a.size + 4) {
        let share = exp(load(part + a.size) - most);
        total += share * load(part + a.size + 1);
        sums += share * load16(part + 16 * index % a.size);
    }
    for (var four = 0u; four < 4u; four++) { // unrolled
        sums[four] /= total;
        if a.gates != 0 {
            sums[four] *= sigmoid(load4(a.gates + block.x * a.qkv_pitch + 16 * index + 4 * four));
        }
    }
    emit(block.x, index, sums);
}
