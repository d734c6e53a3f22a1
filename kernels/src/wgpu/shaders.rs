//! A kernel's source: some files of `device/`, with its constants and its arguments before them.

use std::fmt::Write;

use tandem_model::Format;

use super::weights::{TILE, Unit};
use super::{step, tables};

/// What a device's kernels may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tier {
    pub subgroups: bool,
    /// Packed 8-bit dot products.
    pub integers: bool,
    /// Of cooperative matrices, or zero.
    pub matrix_side: usize,
    /// WGSL cannot ask for that, and arrays stay in registers only with it. On a CPU it only slows the compiler.
    pub unrolled: bool,
}

impl Tier {
    pub const PLAIN: Self = Self { subgroups: false, integers: false, matrix_side: 0, unrolled: false };
}

/// The buffer that a kernel has beside the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Data {
    None,
    Weights,
    /// A cache or a state.
    Kept,
}

impl Data {
    /// How often the buffer is bound, each time with another type.
    pub fn views(self) -> u32 {
        match self {
            Self::None => 3,
            Self::Weights => 1,
            Self::Kept => 2,
        }
    }
}

macro_rules! files {
    ($($name:ident)*) => {
        fn file(name: &str) -> &'static str {
            match name {
                $(stringify!($name) => include_str!(concat!("device/", stringify!($name), ".wgsl")),)*
                _ => unreachable!("{name} is not a file"),
            }
        }
    };
}

files! {
    activate attention blocks cache combine copy_state decode_product delta e4m3 embed float_dot floats heads
    inspect_rows inspect_vectors integer_dot kept likeliest lookups matrix_tiles memory merge no_subgroups normalize operand
    plain_attention plain_product prefill_product product quantized route subgroups vector_tiles weights
}

/// Shapes are arguments wherever they can be, so that a model needs few kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    /// The file that has its `run`, or that is nearest to that.
    pub name: &'static str,
    pub threads: usize,
    pub tier: Tier,
    pub data: Data,
    /// Beside its own, and those that its data and its tier bring.
    pub files: Vec<&'static str>,
    pub format: Option<Format>,
    pub constants: Vec<(&'static str, usize)>,
    pub switches: Vec<(&'static str, bool)>,
    pub arguments: Vec<&'static str>,
}

pub(super) fn has_integer_codes(format: Format) -> bool {
    format.block_values() > 1 && format != Format::FP8
}

impl Kernel {
    pub fn summary(&self) -> String {
        let ways = [("integer_dot", " int8"), ("matrix_tiles", " cooperative")];
        let way = ways.iter().find(|way| self.files.contains(&way.0)).map_or("", |way| way.1);
        let format = self.format.map_or(String::new(), |format| format!(" {format}"));
        format!("{}{format}{way}", self.name.replace('_', " "))
    }

    pub fn source(&self) -> String {
        let mut files =
            vec!["memory", if self.tier.subgroups { "subgroups" } else { "no_subgroups" }, self.name];
        let mut constants = [&[("THREADS", self.threads)], &step::CONSTANTS[..], &self.constants].concat();
        files.extend(&self.files);
        files.extend((self.data == Data::Kept).then_some("kept"));
        if let Some(format) = self.format {
            let unit = Unit::of(format);
            constants.extend([("TILE", TILE), ("UNIT_WORDS", unit.words), ("GROUPS", unit.values / 32)]);
            constants.extend(tables::addresses());
            files.extend(["weights", "e4m3"]);
            files.extend(if has_integer_codes(format) {
                &["quantized", "blocks", "lookups"][..]
            } else {
                &["floats"]
            });
        }
        let mut source = String::new();
        let mut body: String = files.iter().map(|name| file(name)).collect();
        if files.contains(&"matrix_tiles") {
            source += "enable f16;\nenable wgpu_cooperative_matrix;\n";
            // naga takes all that follows from a variable to differ between threads.
            source += "diagnostic(off, derivative_uniformity);\n";
            body = body.replace("MATRIX", &format!("coop_mat{0}x{0}", self.tier.matrix_side));
        }
        if let Some(format) = self.format {
            body = body.replace("DECODE(", &format!("decode_{}(", format.to_string().to_lowercase()));
        }
        constants.iter().for_each(|(name, value)| _ = writeln!(source, "const {name} = {value}u;"));
        self.switches.iter().for_each(|(name, on)| _ = writeln!(source, "const {name} = {on};"));
        _ = writeln!(source, "struct Arguments {{ {}: u32 }}", self.arguments.join(": u32, "));
        source + &if self.tier.unrolled { unrolled(&body, &constants) } else { body }
    }
}

/// Writes out each loop of the form `for (var NAME = 0u; NAME < COUNT; NAME++) { // unrolled`.
fn unrolled(source: &str, constants: &[(&str, usize)]) -> String {
    let (mut lines, mut result) = (source.split_inclusive('\n'), String::new());
    while let Some(line) = lines.next() {
        if !line.trim_end().ends_with("// unrolled") {
            result += line;
            continue;
        }
        let parts: Vec<&str> = line.split_whitespace().collect();
        let (name, count) = (parts[2], parts[7].trim_end_matches([';', 'u']));
        let constant = constants.iter().find(|constant| constant.0 == count).map(|constant| constant.1);
        let end = format!("{}}}", &line[..line.len() - line.trim_start().len()]);
        let body = unrolled(
            &lines.by_ref().take_while(|line| line.trim_end() != end).collect::<String>(),
            constants,
        );
        for index in 0..constant.or(count.parse().ok()).expect("the count is a number or a constant") {
            _ = writeln!(result, "{{ const {name} = {index}u;\n{body}}}");
        }
    }
    result
}
