// Sums the rows that come from the host or go to it, and raises the alarm if they are not finite.

fn run() {
    var sum = 0u;
    for (var column = thread; column < a.width; column += THREADS) {
        let bits = words[a.input + block.x * a.width + column];
        sum += bits;
        if !is_finite(bitcast<f32>(bits)) {
            report(a.alarm);
        }
    }
    sum = fold(sum, WORD_SUM);
    if thread == 0 {
        atomicAdd(&counters[a.sum], sum);
    }
}
