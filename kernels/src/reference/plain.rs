//! The arithmetic of each operation, as pure functions. The reference backend, the audits and the CPU's plain
//! kernels all call these, and no fast kernel does.

use half::f16;
use tandem_model::{Delta, Rope, Tensor};
use tandem_step::KvType;

use crate::{Attend, Mixture, Recur};

const SIZE: usize = Delta::HEAD_DIM;

/// It keeps several sums, which rounds less than one would, and lets the compiler use vectors.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The largest magnitude. As bits, what is not finite is the largest.
pub fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// From a row of gates followed by a row of ups.
pub fn swiglu(row: &[f32]) -> Vec<f32> {
    let (gate, up) = row.split_at(row.len() / 2);
    gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect()
}

/// What RMS norm multiplies `x` by, apart from its weights.
pub fn norm_scale(x: &[f32], epsilon: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

pub fn normed(x: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let scale = norm_scale(x, epsilon);
    x.iter().zip(weights).map(|(x, weight)| x * scale * weight).collect()
}

/// What one stored row means.
pub fn weights(tensor: &Tensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; tensor.columns()];
    tensor.format().decode(tensor.row(row), &mut values);
    values
}

/// The outputs of all the tensors, for each of `rows`.
pub fn multiply(tensors: &[Tensor], rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let mut outputs = vec![Vec::new(); rows.len()];
    for weights in tensors.iter().flat_map(|tensor| (0..tensor.rows()).map(|index| weights(tensor, index))) {
        outputs.iter_mut().zip(rows).for_each(|(output, row)| output.push(dot(row, &weights)));
    }
    outputs
}

/// A row's choices in order, each an expert and its weight.
pub fn route(mixture: &Mixture, logits: &[f32]) -> Vec<(usize, f32)> {
    let mut order: Vec<usize> = (0..mixture.count).collect();
    // Adding zero makes the two zeros equal.
    order.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    let weight = |&expert: &usize| (logits[expert] - logits[order[0]]).exp();
    let total: f32 = order[..mixture.used].iter().map(weight).sum();
    let routed = order[..mixture.used].iter().map(|expert| (*expert, weight(expert) / total));
    let shared = logits.get(mixture.shared_logit()).map(|&logit| (mixture.count, sigmoid(logit)));
    routed.chain(shared).collect()
}

/// A key or a value as the cache keeps it.
pub fn rounded(kv: KvType, head: &[f32]) -> Vec<f32> {
    let scale = peak(head).max(f32::MIN_POSITIVE) / 127.0;
    let round = |&x: &f32| match kv {
        KvType::F16 => f16::from_f32(x).to_f32(),
        KvType::Q8 => (x / scale).round_ties_even() * scale,
    };
    head.iter().map(round).collect()
}

/// One attention operation, a row and a head at a time. `qkv` is the row's whole input.
pub struct Attention<'a> {
    pub attend: &'a Attend,
    pub rope: &'a Rope,
    /// The weights of [`Attend::norms`].
    pub norms: Option<[&'a [f32]; 2]>,
}

impl Attention<'_> {
    fn part<'q>(&self, qkv: &'q [f32], index: usize) -> &'q [f32] {
        &qkv[index * self.attend.heads.size..][..self.attend.heads.size]
    }

    /// A query or a key, normed and turned.
    pub fn turned(&self, qkv: &[f32], index: usize, position: usize) -> Vec<f32> {
        let (raw, kind) = (self.part(qkv, index), usize::from(index >= self.attend.heads.queries));
        let mut head = match self.attend.norms.zip(self.norms) {
            Some((norms, weights)) => normed(raw, weights[kind], norms[kind].epsilon),
            None => raw.to_vec(),
        };
        let pairs = self.rope.frequencies.len();
        for (i, (cos, sin)) in self.rope.turns(position).enumerate() {
            (head[i], head[i + pairs]) =
                (head[i] * cos - head[i + pairs] * sin, head[i + pairs] * cos + head[i] * sin);
        }
        head
    }

    /// The key and then the value that a row adds to the cache, before they are [`rounded`].
    pub fn entry(&self, qkv: &[f32], kv_head: usize, position: usize) -> Vec<f32> {
        let key = self.attend.heads.queries + kv_head;
        [&self.turned(qkv, key, position), self.part(qkv, key + self.attend.heads.kv)].concat()
    }

    /// A query head's result before its gate. `read` gives the cache's entry for each position up to the row's.
    pub fn attend(
        &self,
        qkv: &[f32],
        head: usize,
        position: usize,
        mut read: impl FnMut(usize, &mut [f32]),
    ) -> Vec<f32> {
        let query = self.turned(qkv, head, position);
        let (mut entry, mut sums) = (vec![0.0; 2 * query.len()], vec![0.0; query.len()]);
        let (mut most, mut total) = (f64::MIN, 0.0);
        for earlier in 0..=position {
            read(earlier, &mut entry);
            let (key, value) = entry.split_at(query.len());
            let score = f64::from(dot(&query, key) * self.attend.scale);
            if score > most {
                let shrink = (std::mem::replace(&mut most, score) - score).exp();
                sums.iter_mut().chain([&mut total]).for_each(|sum| *sum *= shrink);
            }
            let weight = (score - most).exp();
            total += weight;
            sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        }
        sums.iter().map(|sum| (sum / total) as f32).collect()
    }

    pub fn gate(&self, qkv: &[f32], head: usize, result: &mut [f32]) {
        if self.attend.gated {
            let gates = self.part(qkv, self.attend.heads.queries + 2 * self.attend.heads.kv + head);
            result.iter_mut().zip(gates).for_each(|(x, &gate)| *x *= sigmoid(gate));
        }
    }
}

/// One DeltaNet operation, a row and a value head at a time. Inputs and states are laid out as in
/// [`crate::Recording::Recur`].
pub struct Recurrence<'a> {
    pub recur: &'a Recur,
    pub convolution: &'a [f32],
    pub rate: &'a [f32],
    pub bias: &'a [f32],
    pub norm: &'a [f32],
}

/// What one row does to a head's matrix.
pub struct Update {
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    decay: f32,
    beta: f32,
}

impl Update {
    /// Updates the run of the matrix that belongs to one element of the value, and returns that element's result.
    pub fn apply(&self, element: usize, run: &mut [f32]) -> f32 {
        let change = self.beta * (self.value[element] - self.decay * dot(run, &self.key));
        run.iter_mut().zip(&self.key).for_each(|(x, key)| *x = *x * self.decay + key * change);
        dot(run, &self.query)
    }
}

impl Recurrence<'_> {
    /// The values in a row's query, key and value.
    pub const CHANNELS: usize = 3 * SIZE;
    pub const INPUTS: usize = Self::CHANNELS + SIZE + 2;
    pub const HISTORY: usize = (Delta::TAPS - 1) * Self::CHANNELS;
    pub const STATE: usize = Self::HISTORY + SIZE * SIZE;

    /// Where the head's query, key and value start among all channels.
    fn channels(&self, head: usize) -> [usize; 3] {
        Recur::channels(self.recur.heads, head).map(|index| index * SIZE)
    }

    /// The head's part of a whole row.
    pub fn inputs(&self, row: &[f32], head: usize) -> Vec<f32> {
        let [gates, alphas, betas, _] = Recur::columns(self.recur.heads);
        let parts = self.channels(head).into_iter().chain([gates + head * SIZE]);
        parts
            .flat_map(|first| &row[first..][..SIZE])
            .chain([&row[alphas + head], &row[betas + head]])
            .copied()
            .collect()
    }

    /// `window` has the three rows before, of which only the channels are read, and then the row's own inputs.
    pub fn update(&self, head: usize, window: [&[f32]; Delta::TAPS]) -> Update {
        let convolve = |part: usize| -> Vec<f32> {
            let taps = self.convolution.as_chunks::<{ Delta::TAPS }>().0[self.channels(head)[part]..].iter();
            let mix = |(channel, taps): (usize, &[f32; Delta::TAPS])| {
                silu(taps.iter().zip(window).map(|(tap, row)| tap * row[channel]).sum())
            };
            (part * SIZE..(part + 1) * SIZE).zip(taps).map(mix).collect()
        };
        let scaled = |x: Vec<f32>, length: f32| {
            let scale = length / (dot(&x, &x) + 1e-6).sqrt();
            x.iter().map(|x| x * scale).collect()
        };
        let own = window[Delta::TAPS - 1];
        let alpha = own[Self::INPUTS - 2] + self.bias[head];
        let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
        Update {
            query: scaled(convolve(0), (SIZE as f32).sqrt().recip()),
            key: scaled(convolve(1), 1.0),
            value: convolve(2),
            decay: (self.rate[head] * softplus).exp(),
            beta: sigmoid(own[Self::INPUTS - 1]),
        }
    }

    /// What each of a row's results is multiplied by, to norm it and gate it.
    pub fn factors(&self, inputs: &[f32], results: &[f32]) -> impl Iterator<Item = f32> {
        let scale = norm_scale(results, self.recur.norm.epsilon);
        self.norm
            .iter()
            .zip(&inputs[Self::CHANNELS..])
            .map(move |(weight, &gate)| scale * weight * silu(gate))
    }

    /// Takes `state` past one row, and returns the head's output.
    pub fn step(&self, head: usize, inputs: &[f32], state: &mut [f32]) -> Vec<f32> {
        let (history, matrix) = state.split_at_mut(Self::HISTORY);
        let earlier = |age: usize| &history[age * Self::CHANNELS..];
        let update = self.update(head, [earlier(0), earlier(1), earlier(2), inputs]);
        history.copy_within(Self::CHANNELS.., 0);
        history[Self::HISTORY - Self::CHANNELS..].copy_from_slice(&inputs[..Self::CHANNELS]);
        let results: Vec<f32> =
            matrix.chunks_mut(SIZE).enumerate().map(|(element, run)| update.apply(element, run)).collect();
        results.iter().zip(self.factors(inputs, &results)).map(|(result, factor)| result * factor).collect()
    }
}
