//! Panels as the tensors that they were made from. A task is one panel.

use tandem_model::Tensor;

use super::Rows;
use crate::Matrix;
use crate::checksum::checksum;
use crate::cpu::formats::{Layout, on_format, stored_bytes};
use crate::cpu::panels::{PANEL_ROWS, Panels};
use crate::cpu::pass::Pass;
use crate::cpu::simd::Line;
use crate::reference::plain::{multiply, swiglu, weights};

/// The stored bytes of a panel's first `rows`.
fn unpack<L: Layout>(panel: &[Line], rows: usize) -> Vec<u8> {
    let (mut stored, mut block) = (Vec::new(), vec![0; L::BYTES]);
    for row in 0..rows {
        for lines in panel.chunks_exact(L::LINES) {
            let (shorts, words) = lines.split_at(L::SHORTS.len() / 2);
            let (before, rest) = block.split_at_mut(L::SHORTS.start);
            let (halves, after) = rest.split_at_mut(L::SHORTS.len());
            let shorts = bytemuck::cast_slice::<_, [u16; PANEL_ROWS]>(shorts).iter();
            halves
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(shorts)
                .for_each(|(bytes, line)| *bytes = line[row].to_le_bytes());
            let words = bytemuck::cast_slice::<_, [u32; PANEL_ROWS]>(words).iter();
            let places = before.as_chunks_mut().0.iter_mut().chain(after.as_chunks_mut().0);
            places.zip(words).for_each(|(bytes, lines)| *bytes = lines[row].to_le_bytes());
            L::restore(&mut block);
            stored.extend_from_slice(&block[..const { stored_bytes(L::FORMAT) }]);
        }
    }
    stored
}

/// A panel's rows, and whether they matched their checksum.
fn tensor(matrix: &Panels, index: usize) -> (Tensor, bool) {
    let (panel, (lines, sum)) = (&matrix.panels[index], matrix.lines(index));
    let bytes = on_format!(panel.format, L => unpack::<L>(lines, panel.outputs.len()));
    let tensor = Tensor::new(panel.format, panel.outputs.len(), matrix.columns, bytes);
    (tensor.expect("a panel holds whole rows"), checksum(lines) == sum)
}

impl Pass<'_> {
    /// Each token's row of the table.
    pub(super) fn look_up(&mut self, table: Matrix) -> Rows {
        let (tokens, table) = (self.tokens(), &self.weights.matrices[table.0]);
        let rows = self.pool.map(tokens.len(), |row| {
            let (tensor, intact) = tensor(table, tokens[row] / PANEL_ROWS);
            (weights(&tensor, tokens[row] % PANEL_ROWS), intact)
        });
        self.verdict.matrix(rows.iter().all(|row| row.1), table);
        rows.into_iter().map(|row| row.0).collect()
    }

    /// One expert's outputs for each of `rows`. Those of a gated matrix are `silu(gate) * up`.
    pub(super) fn product(&mut self, matrix: Matrix, expert: usize, rows: &[Vec<f32>]) -> Rows {
        let matrix = &self.weights.matrices[matrix.0];
        let panels = matrix.panels.len() / matrix.experts;
        let parts = self.pool.map(panels, |index| {
            let (tensor, intact) = tensor(matrix, expert * panels + index);
            (multiply(&[tensor], rows), intact)
        });
        self.verdict.matrix(parts.iter().all(|part| part.1), matrix);
        let join = |row: usize| {
            let part = |index: usize| &parts[index].0[row][..];
            if matrix.gated {
                (0..panels)
                    .step_by(2)
                    .flat_map(|gate| swiglu(&[part(gate), part(gate + 1)].concat()))
                    .collect()
            } else {
                (0..panels).flat_map(part).copied().collect()
            }
        };
        (0..rows.len()).map(join).collect()
    }
}
