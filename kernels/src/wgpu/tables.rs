//! The tables that formats look their codes up in. The workspace starts with them.

use tandem_model::lookup::*;

fn all() -> [(&'static str, &'static [u8]); 7] {
    [
        ("IQ4_VALUES", bytemuck::cast_slice(&IQ4_VALUES)),
        ("FP4_VALUES", bytemuck::cast_slice(&FP4_VALUES)),
        ("IQ2_XXS_BOOK", IQ2_XXS_BOOK),
        ("IQ2_XS_BOOK", IQ2_XS_BOOK),
        ("IQ2_S_BOOK", IQ2_S_BOOK),
        ("IQ3_XXS_BOOK", IQ3_XXS_BOOK),
        ("IQ3_S_BOOK", IQ3_S_BOOK),
    ]
}

/// What is set aside for them and their checksum.
pub(super) const ROOM: usize = 4608;

pub(super) fn addresses() -> impl Iterator<Item = (&'static str, usize)> {
    all()
        .into_iter()
        .scan(0, |next, (name, table)| Some((name, std::mem::replace(next, *next + table.len() / 4))))
}

pub(super) fn words() -> Vec<u32> {
    bytemuck::pod_collect_to_vec(&all().map(|table| table.1).concat())
}
