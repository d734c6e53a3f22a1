mod bandwidth;

use tandem_model::Format;
use tandem_step::Phase;

use crate::cuda::arguments::Ending;
use crate::cuda::packing::{Layout, STRIP_ROWS, device_format};
use crate::cuda::tiling::{self, Chosen, DECODE_SIZES, Form, Kernel, Routing, Seat, Target};

fn decode_kernel(target: &Target, form: &Form, rows: usize) -> Kernel {
    if target.portable {
        return target.portable_product(form, Phase::Decode, rows).0;
    }
    let norms = form.ending != Ending::Accumulate && form.tiles < 48;
    let gang = (rows > 1).then(|| target.gang_product(form, rows)).flatten();
    gang.unwrap_or_else(|| target.decode_product(form, rows, norms, Seat::Wide))
}

/// Every kernel that reads weights, with every format, size and ending at least once.
pub fn kernels(target: &Target, formats: &[Format]) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    kernels.extend([Phase::Prefill, Phase::Decode].map(|phase| tiling::normalize(phase, 20)));
    let mut formats: Vec<_> = formats.iter().map(|&format| vec![device_format(format)]).collect();
    formats.dedup();
    formats.push(vec![Format::Q4_K, Format::Q8_0, Format::IQ2_S, Format::F16]);
    let endings = [Ending::Swiglu, Ending::Store, Ending::Accumulate, Ending::Silu, Ending::Multiply];
    for (index, formats) in formats.into_iter().enumerate() {
        let (tiles, ending) = ([16, 48, 3, 112][index % 4], endings[index % 5]);
        let form = Form { formats, tiles, ending, gated_width: [0, 352][index % 2], chosen: None };
        kernels.push(tiling::embed(form.formats[0], tiles));
        kernels.push(decode_kernel(target, &form, DECODE_SIZES[index % 3]));
        kernels.push(target.prefill_product(&form).0);
    }
    let routing = Routing { experts: 256, used: 8, choices: 9 };
    for (tiles, ending, choices) in
        [(8, Ending::Swiglu, 0..9), (2, Ending::Accumulate, 0..8), (8, Ending::Accumulate, 8..9)]
    {
        let chosen = Some(Chosen { routing, first_expert: 32 * choices.start, choices, expert_strips: 64 });
        let form = Form { formats: vec![Format::Q4_K], tiles, ending, gated_width: 0, chosen };
        kernels.extend([1, 16].map(|rows| decode_kernel(target, &form, rows)));
    }
    kernels.extend(tiling::dispatch(routing, 8));
    kernels
}

/// The fewest bits that a weight takes in any file. Tandem's own formats add a zero point or repeat a scale.
fn bits_in_a_file(format: Format) -> f64 {
    match format {
        Format::INT4_G32 | Format::NVFP4 => 4.5,
        Format::INT4_G64 => 4.25,
        Format::INT4_G128 => 4.0,
        Format::FP8 => 8.0,
        _ => 8.0 * format.block_bytes() as f64 / format.block_values() as f64,
    }
}

#[test]
fn weights_grow_by_at_most_a_tenth() {
    // SmolLM2-135M and 360M, Qwen2.5-0.5B, Granite's experts, Qwen3.6-27B, and shares of those by head or block.
    let shapes = [
        [192, 576],
        [576, 1536],
        [49152, 576],
        [320, 960],
        [128, 896],
        [4864, 896],
        [1024, 512],
        [48, 5120],
        [5120, 17408],
        [576, 192],
        [576, 384],
        [960, 320],
        [2048, 128],
        [352, 576],
    ];
    for &format in Format::ALL {
        for [rows, columns] in shapes.into_iter().filter(|shape| shape[1] % format.block_values() == 0) {
            let held = Layout::new(device_format(format), rows.div_ceil(STRIP_ROWS), columns).bytes();
            let growth = 8.0 * held as f64 / (bits_in_a_file(format) * (rows * columns) as f64);
            assert!(growth <= 1.1, "{rows} x {columns} {format} weights grow by {growth}");
        }
    }
}
