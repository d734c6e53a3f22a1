use tandem_model::Format;
use tandem_step::Phase;

use crate::cuda::arguments::Ending;
use crate::cuda::packing::device_format;
use crate::cuda::tiling::{self, DECODE_SIZES, Input, Kernel, Routing, Seat, Target};

/// Every kernel that reads weights, with every format, size and ending at least once.
pub fn kernels(target: &Target, formats: &[Format]) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    kernels.extend([Phase::Prefill, Phase::Decode].map(|phase| tiling::normalize(phase, 20)));
    let mut formats: Vec<_> = formats.iter().map(|&format| vec![device_format(format)]).collect();
    formats.dedup();
    formats.push(vec![Format::Q4_K, Format::Q8_0, Format::Q6_K, Format::F16]);
    let endings = [Ending::Swiglu, Ending::Store, Ending::Accumulate, Ending::Silu, Ending::Multiply];
    for (index, formats) in formats.iter().enumerate() {
        let (rows, tiles, ending) =
            (DECODE_SIZES[index % 3], [16, 48, 3, 112][index % 4], endings[index % 5]);
        kernels.push(tiling::embed(formats[0], tiles));
        kernels.push(target.decode_product(
            formats,
            tiles,
            ending,
            Input { rows, norms: rows == 1 && tiles < 48, routed: None },
            Seat::Wide,
        ));
        kernels.push(target.prefill_product(formats, tiles, ending).0);
    }
    let routing = Routing { experts: 256, used: 8, choices: 9 };
    kernels.push(target.decode_product(
        &[Format::Q4_K],
        8,
        Ending::Swiglu,
        Input { rows: 1, norms: true, routed: Some((routing, 8)) },
        Seat::Wide,
    ));
    kernels.push(target.decode_product(
        &[Format::Q6_K],
        18,
        Ending::Accumulate,
        Input { rows: 1, norms: false, routed: Some((routing, 2)) },
        Seat::Narrow,
    ));
    kernels.extend(tiling::dispatch(routing, 8));
    kernels
}
