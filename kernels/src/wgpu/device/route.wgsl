// A workgroup for each row picks its experts. A choice's route is its expert and its weight. Each expert also gets a
// list of its entries, whose order changes no result.

var<workgroup> ranks: array<u32, 1024>;
var<workgroup> chosen: array<u32, 16>;

fn run() {
    let logits = a.logits + block.x * a.pitch;
    for (var expert = thread; expert < a.count; expert += THREADS) {
        ranks[expert] = rank_of(words[logits + expert]);
    }
    workgroupBarrier();
    for (var expert = thread; expert < a.count; expert += THREADS) {
        let own = ranks[expert];
        var ahead = 0u;
        for (var other = 0u; other < a.count; other++) {
            ahead += u32(ranks[other] > own || (ranks[other] == own && other < expert));
        }
        if ahead < a.used {
            chosen[ahead] = expert;
        }
    }
    workgroupBarrier();
    if thread >= a.choices {
        return;
    }
    var expert = a.count;
    var weight = 0.0;
    if thread < a.used {
        let most = load(logits + chosen[0]);
        for (var choice = 0u; choice < a.used; choice++) {
            weight += exp(load(logits + chosen[choice]) - most);
        }
        expert = chosen[thread];
        weight = exp(load(logits + expert) - most) / weight;
    } else {
        weight = sigmoid(vec4f(load(logits + a.shared_logit))).x;
    }
    let entry = block.x * a.choices + thread;
    words[a.routes + 2 * entry] = expert;
    store(a.routes + 2 * entry + 1, weight);
    words[a.lists + expert * a.list_pitch + atomicAdd(&counters[a.counts + expert], 1u)] = entry;
}
