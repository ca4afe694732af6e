//! Measuring tiles, and cutting them to size.

use super::tile::{Axis, Tile};
use crate::Result;

/// The most that one piece may be.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// Bytes of the record, from its first to its last.
    pub extent: u64,
    /// Bytes between neighbouring elements.
    pub gap: u64,
    pub elements: u64,
}

fn count(axes: &[Axis]) -> u64 {
    axes.iter().map(|axis| axis.len as u64).product()
}

fn reach(axes: &[Axis]) -> u64 {
    1 + axes.iter().map(|axis| (axis.len as u64 - 1) * axis.from).sum::<u64>()
}

/// The elements passed over in a step along each axis, or `None` where steps overlap.
fn gaps(axes: &[Axis]) -> impl Iterator<Item = Option<u64>> {
    (0..axes.len()).map(|at| axes[at].from.checked_sub(reach(&axes[at + 1..])))
}

/// Whether the axes lead from the first element to one that is marked.
fn reaches_marked(axes: &[Axis], marks: &[bool]) -> bool {
    let Some((axis, inner)) = axes.split_first() else { return marks[0] };
    (0..axis.len).any(|at| reaches_marked(inner, &marks[at * axis.from as usize..]))
}

impl Tile<'_> {
    /// Whether it holds a marked element. There is a mark for each element of its extent.
    pub(super) fn holds_marked(&self, marks: &[bool]) -> bool {
        reaches_marked(self.axes(), marks)
    }

    fn width(&self) -> u64 {
        self.conversion().from.width() as u64
    }

    pub(super) fn extent(&self) -> u64 {
        reach(self.axes()) * self.width()
    }

    pub(super) fn output_size(&self) -> u64 {
        count(self.axes()) * self.conversion().to.width() as u64
    }

    /// At most how many different bytes of the record it holds.
    pub(super) fn coverage(&self) -> u64 {
        reach(self.axes()).min(count(self.axes())) * self.width()
    }

    /// Whether it holds each byte of its extent exactly once.
    pub(super) fn is_dense(&self) -> bool {
        gaps(self.axes()).all(|gap| gap == Some(0))
    }

    /// Whether it skips more than this many bytes anywhere.
    pub(super) fn has_gap_over(&self, bytes: u64) -> bool {
        gaps(self.axes()).flatten().any(|gap| gap * self.width() > bytes)
    }

    /// Whether its pieces follow one another in the record, and never go back.
    pub(super) fn is_forward(&self) -> bool {
        gaps(self.axes()).all(|gap| gap.is_some())
    }

    /// Whether what is far apart in the record is close together in the output.
    pub(super) fn is_transposed(&self) -> bool {
        matches!(self.axes(), [outer, .., inner] if outer.to.unsigned_abs() < inner.to.unsigned_abs())
    }

    /// The axis to cut and how much of it fits, unless the whole tile does.
    fn first_cut(&self, bounds: Bounds) -> Option<(usize, usize)> {
        let (axes, width) = (self.axes(), self.width());
        let (outer, inner) = axes.split_first()?;
        if self.has_gap_over(bounds.gap) {
            return Some((0, 1));
        }
        let fitting = |axis: &Axis| (bounds.elements / (count(axes) / axis.len as u64)).max(1);
        if self.extent() > bounds.extent {
            let room = (bounds.extent / width).saturating_sub(reach(inner));
            return Some((0, fitting(outer).min(room / outer.from.max(1) + 1) as usize));
        }
        if count(axes) <= bounds.elements {
            return None;
        }
        // Bytes that are read repeatedly anyway are best cut in the order that they are written.
        let sparsest = (0..axes.len()).max_by_key(|&at| axes[at].to.unsigned_abs());
        let axis = sparsest.filter(|_| !self.is_forward()).unwrap_or(0);
        Some((axis, fitting(&axes[axis]) as usize))
    }

    /// Hand over its pieces. A forward tile's come in the record's order.
    pub(super) fn cut(
        mut self,
        bounds: Bounds,
        take: &mut impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        while let Some((axis, count)) = self.first_cut(bounds) {
            let (first, rest) = self.split(axis, count);
            let Some(rest) = rest else { return take(first) };
            // Either the piece fits or it has an axis fewer, so this goes no deeper than the axes.
            first.cut(bounds, take)?;
            self = rest;
        }
        take(self)
    }
}
