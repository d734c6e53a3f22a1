//! Common cards, for plans on those that are not present.

use tandem_kernels::{Cpu, Cuda, Device, Probe, Wgpu};

pub struct Card {
    name: &'static str,
    /// What the driver and an idle process leave free, in MiB.
    free: u64,
    /// In GB/s, from the data sheet, as are the rest.
    bandwidth: u32,
    /// The compute capability and the processors of a card that CUDA drives.
    cuda: Option<(u32, usize)>,
}

/// The part of the data sheet's bandwidth that kernels reach. It was measured on an H100.
const REACHED: f64 = 0.85;

const fn card(name: &'static str, gibibytes: u64, bandwidth: u32, cuda: Option<(u32, usize)>) -> Card {
    // About 400 MiB and 1.5% are never free.
    Card { name, free: gibibytes * 1009 - 400, bandwidth, cuda }
}

const CARDS: &[Card] = &[
    card("gtx1070", 8, 256, Some((61, 15))),
    card("gtx1080ti", 11, 484, Some((61, 28))),
    card("p40", 24, 346, Some((61, 30))),
    card("rtx2080ti", 11, 616, Some((75, 68))),
    card("rtx3060", 12, 360, Some((86, 28))),
    card("rtx3070", 8, 448, Some((86, 46))),
    card("rtx3080", 10, 760, Some((86, 68))),
    card("rtx3090", 24, 936, Some((86, 82))),
    card("rtx4060ti", 16, 288, Some((89, 34))),
    card("rtx4070", 12, 504, Some((89, 46))),
    card("rtx4080", 16, 717, Some((89, 76))),
    card("rtx4090", 24, 1008, Some((89, 128))),
    card("rtx5060ti", 16, 448, Some((120, 36))),
    card("rtx5070", 12, 672, Some((120, 48))),
    card("rtx5080", 16, 960, Some((120, 84))),
    card("rtx5090", 32, 1792, Some((120, 170))),
    card("a6000", 48, 768, Some((86, 84))),
    card("a100", 80, 2039, Some((80, 108))),
    card("h100", 80, 3350, Some((90, 132))),
    card("rx6700xt", 12, 384, None),
    // Of 128 GB that it shares with the system.
    card("gb10", 110, 273, Some((121, 48))),
];

impl Card {
    /// Case, spaces and dashes do not matter.
    pub fn named(text: &str) -> Result<&'static Self, String> {
        let name = text.to_lowercase().replace([' ', '-'], "");
        CARDS.iter().find(|card| card.name == name).ok_or_else(|| {
            format!("the cards are {}", Vec::from_iter(CARDS.iter().map(|card| card.name)).join(", "))
        })
    }

    pub fn device(&self, ordinal: usize) -> Device {
        if self.cuda.is_some() { Device::Cuda(ordinal) } else { Device::Wgpu(ordinal) }
    }

    pub fn probe(&self) -> Probe {
        let (free, bandwidth) = (self.free << 20, REACHED * 1e9 * f64::from(self.bandwidth));
        let probe = match self.cuda {
            Some((architecture, processors)) => Cuda::describe(architecture, processors, free, bandwidth),
            None => Wgpu::describe(false, free, bandwidth),
        };
        Probe { description: format!("{}, assumed", self.name), ..probe }
    }
}

/// The machine that the cards are taken to be in.
pub fn desktop() -> (Device, Probe) {
    let (threads, description) = (8, "8 cores with 32 GB of RAM, assumed".into());
    (Device::Cpu { threads }, Probe { description, ..Cpu::describe(threads, 28 << 30, 40e9) })
}
