//! Common cards, for plans on those that are not present.

use tandem_kernels::{Cuda, Probe};

pub struct Card {
    name: &'static str,
    /// What the driver and an idle process leave free, in MiB.
    free: u64,
    /// In GB/s, from the data sheet, as are the rest.
    bandwidth: u32,
    architecture: u32,
    processors: usize,
}

/// The part of the data sheet's bandwidth that kernels reach. It was measured on an H100.
const REACHED: f64 = 0.85;

const fn card(
    name: &'static str,
    gibibytes: u64,
    bandwidth: u32,
    architecture: u32,
    processors: usize,
) -> Card {
    // About 400 MiB and 1.5% are never free.
    Card { name, free: gibibytes * 1009 - 400, bandwidth, architecture, processors }
}

const CARDS: &[Card] = &[
    card("gtx1070", 8, 256, 61, 15),
    card("gtx1080ti", 11, 484, 61, 28),
    card("p40", 24, 346, 61, 30),
    card("rtx2080ti", 11, 616, 75, 68),
    card("rtx3060", 12, 360, 86, 28),
    card("rtx3070", 8, 448, 86, 46),
    card("rtx3080", 10, 760, 86, 68),
    card("rtx3090", 24, 936, 86, 82),
    card("rtx4060ti", 16, 288, 89, 34),
    card("rtx4070", 12, 504, 89, 46),
    card("rtx4080", 16, 717, 89, 76),
    card("rtx4090", 24, 1008, 89, 128),
    card("rtx5060ti", 16, 448, 120, 36),
    card("rtx5070", 12, 672, 120, 48),
    card("rtx5080", 16, 960, 120, 84),
    card("rtx5090", 32, 1792, 120, 170),
    card("a6000", 48, 768, 86, 84),
    card("a100", 80, 2039, 80, 108),
    card("h100", 80, 3350, 90, 132),
    // Of 128 GB that it shares with the system.
    card("gb10", 110, 273, 121, 48),
];

impl Card {
    /// Case, spaces and dashes do not matter.
    pub fn named(text: &str) -> Result<&'static Self, String> {
        let name = text.to_lowercase().replace([' ', '-'], "");
        CARDS.iter().find(|card| card.name == name).ok_or_else(|| {
            format!("the cards are {}", Vec::from_iter(CARDS.iter().map(|card| card.name)).join(", "))
        })
    }

    pub fn probe(&self) -> Probe {
        let bandwidth = REACHED * 1e9 * f64::from(self.bandwidth);
        let probe = Cuda::describe(self.architecture, self.processors, self.free << 20, bandwidth);
        Probe { description: format!("{}, assumed", self.name), ..probe }
    }
}
