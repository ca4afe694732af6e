//! A view of a record, paired with the memory that it is to fill.
//!
//! A tile has sole use of its output's elements, and splitting one divides them. That is what
//! lets threads fill interleaved parts of one array.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::convert::Conversion;
use crate::tensor::{elements, row_major};

/// The side of the squares in which a transposition moves elements.
const SQUARE: usize = 16;
/// This many rows, each shorter than a square's, fit the L1 cache.
const SHORT_ROWS: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub len: usize,
    /// The step in the record, in elements, and in the output, in bytes.
    pub from: u64,
    pub to: isize,
}

pub(crate) struct Tile<'a> {
    conversion: Conversion,
    offset: u64,
    /// Those longer than 1, from the outermost in the record to the innermost.
    axes: SmallVec<[Axis; 1]>,
    out: *mut u8,
    /// The caller's number for the array that it is part of, by which an overflow is reported.
    output: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a tile is an exclusive borrow of its output's elements, as a `&mut [u8]` is.
unsafe impl Send for Tile<'_> {}

impl<'a> Tile<'a> {
    /// A view into a row-major buffer of exactly its size. `None` if it has no elements.
    pub fn contiguous(
        out: &'a mut [u8],
        conversion: Conversion,
        offset: u64,
        shape: &[i64],
        strides: &[i64],
    ) -> Option<Self> {
        let width = conversion.to.width();
        assert_eq!(out.len() as u64, elements(shape).saturating_mul(width as u64));
        let steps =
            row_major(shape).into_iter().map(|step| (step as isize).wrapping_mul(width as isize));
        // SAFETY: row-major steps reach each of the buffer's elements once, and nothing else.
        unsafe { Self::new(out.as_mut_ptr(), steps, conversion, offset, shape, strides) }
    }

    /// A view into strided memory. `None` if it has no elements.
    ///
    /// # Safety
    ///
    /// `steps` has a stride in bytes for each axis. The elements of the conversion's target that
    /// they reach from `out` must be initialized, writable and distinct, and used by nothing else
    /// during `'a`.
    pub unsafe fn new(
        mut out: *mut u8,
        steps: impl Iterator<Item = isize>,
        conversion: Conversion,
        mut offset: u64,
        shape: &[i64],
        strides: &[i64],
    ) -> Option<Self> {
        if shape.contains(&0) {
            return None;
        }
        let given = shape.iter().zip(strides).zip(steps).filter(|((len, _), _)| **len > 1);
        let mut sorted = SmallVec::<[_; 8]>::new();
        for ((&len, &from), mut to) in given {
            // An axis that runs backwards is read from its other end, and written backwards.
            if from < 0 {
                offset -= (len as u64 - 1) * from.unsigned_abs() * conversion.from.width() as u64;
                (out, to) = (out.wrapping_offset((len as isize - 1) * to), -to);
            }
            sorted.push(Axis { len: len as usize, from: from.unsigned_abs(), to });
        }
        sorted.sort_by_key(|axis| std::cmp::Reverse(axis.from));
        let mut axes = SmallVec::<[Axis; 1]>::new();
        for axis in sorted {
            match axes.last_mut() {
                Some(outer)
                    if axis.from.checked_mul(axis.len as u64) == Some(outer.from)
                        && axis.to.checked_mul(axis.len as isize) == Some(outer.to) =>
                {
                    *outer = Axis { len: outer.len * axis.len, ..axis };
                }
                _ => axes.push(axis),
            }
        }
        Some(Self { conversion, offset, axes, out, output: 0, borrow: PhantomData })
    }

    /// The same tile, as part of the output with this number.
    #[cfg(any(test, feature = "python"))]
    pub fn of_output(self, output: usize) -> Self {
        Self { output, ..self }
    }

    pub(super) fn output(&self) -> usize {
        self.output
    }

    pub(super) fn conversion(&self) -> Conversion {
        self.conversion
    }

    /// Where in the record its first element is, in bytes.
    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    pub(super) fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// Its first `count` positions along an axis, and the rest if there is any.
    pub(super) fn split(mut self, axis: usize, count: usize) -> (Self, Option<Self>) {
        let Axis { len, from, to } = self.axes[axis];
        assert!(count > 0);
        if count >= len {
            return (self, None);
        }
        let offset = self.offset + count as u64 * from * self.conversion.from.width() as u64;
        let out = self.out.wrapping_offset(count as isize * to);
        let mut rest = Self { offset, out, axes: self.axes.clone(), ..self };
        for (tile, len) in [(&mut self, count), (&mut rest, len - count)] {
            tile.axes[axis].len = len;
            if len == 1 {
                tile.axes.remove(axis);
            }
        }
        (self, Some(rest))
    }

    /// Its output, if that and the view are each one run of elements.
    pub(super) fn as_run(&mut self) -> Option<&mut [u8]> {
        let width = self.conversion.to.width();
        let len = match self.axes[..] {
            [] => 1,
            [Axis { len, from: 1, to }] if to == width as isize => len,
            _ => return None,
        };
        // SAFETY: these are exactly the tile's elements, and the result borrows the tile.
        Some(unsafe { std::slice::from_raw_parts_mut(self.out, len * width) })
    }

    /// Fill the output from converted elements, laid out as they are in the record.
    pub(super) fn scatter(self, values: &[u8]) {
        match self.conversion.to.width() {
            1 => self.scatter_as::<1>(values.as_chunks().0),
            2 => self.scatter_as::<2>(values.as_chunks().0),
            4 => self.scatter_as::<4>(values.as_chunks().0),
            8 => self.scatter_as::<8>(values.as_chunks().0),
            _ => self.scatter_as::<16>(values.as_chunks().0),
        }
    }

    fn scatter_as<const N: usize>(self, values: &[[u8; N]]) {
        assert_eq!(N, self.conversion.to.width());
        let unit = Axis { len: 1, from: 0, to: 0 };
        let mut outer: SmallVec<[Axis; 8]> = self.axes.iter().copied().collect();
        let densest = (0..outer.len()).min_by_key(|&at| outer[at].to.unsigned_abs());
        let along = densest.map_or(unit, |at| outer.remove(at));
        let across = outer.pop().unwrap_or(unit);
        // SAFETY: these are the tile's own axes, from its own start.
        unsafe { planes(values, self.out, &outer, across, along) }
    }
}

/// # Safety
///
/// Every element that the axes reach from `out` must be the caller's to write.
unsafe fn planes<const N: usize>(
    values: &[[u8; N]],
    out: *mut u8,
    outer: &[Axis],
    across: Axis,
    along: Axis,
) {
    let Some((axis, inner)) = outer.split_first() else {
        // SAFETY: the caller's promise, for the two axes that are left.
        return unsafe { plane(values, out, across, along) };
    };
    for at in 0..axis.len {
        let (values, out) =
            (&values[at * axis.from as usize..], out.wrapping_offset(at as isize * axis.to));
        // SAFETY: the caller's promise, at a position within this axis.
        unsafe { planes(values, out, inner, across, along) }
    }
}

/// `along` is the axis that is densest in the output.
///
/// # Safety
///
/// As for [`planes`].
unsafe fn plane<const N: usize>(values: &[[u8; N]], out: *mut u8, across: Axis, along: Axis) {
    let from =
        |row: usize, column: usize| row * across.from as usize + column * along.from as usize;
    let to = |row: usize, column: usize| {
        out.wrapping_offset(row as isize * across.to + column as isize * along.to).cast::<[u8; N]>()
    };
    let dense = along.to == N as isize;
    if dense && along.from == 1 {
        for row in 0..across.len {
            let run = &values[from(row, 0)..][..along.len];
            // SAFETY: the row's elements are adjacent, and the input is no part of any output.
            unsafe { to(row, 0).copy_from_nonoverlapping(run.as_ptr(), run.len()) }
        }
        return;
    }
    if across.from == 1 && along.len < SQUARE {
        // As in a channels-last kernel, no square would be full. Each column is a run of the input.
        for top in (0..across.len).step_by(SHORT_ROWS) {
            let height = SHORT_ROWS.min(across.len - top);
            for column in 0..along.len {
                for (row, value) in (top..).zip(&values[from(top, column)..][..height]) {
                    // SAFETY: this element is within the plane, and needs no alignment.
                    unsafe { to(row, column).write(*value) }
                }
            }
        }
        return;
    }
    // In squares, so that each cache line on either side is used whole while it is at hand.
    for top in (0..across.len).step_by(SQUARE) {
        for left in (0..along.len).step_by(SQUARE) {
            let (rows, columns) =
                (top..across.len.min(top + SQUARE), left..along.len.min(left + SQUARE));
            if dense && across.from == 1 && rows.len() == SQUARE && columns.len() == SQUARE {
                let mut square = [[[0; N]; SQUARE]; SQUARE];
                for (line, column) in square.iter_mut().zip(columns) {
                    line.copy_from_slice(&values[from(top, column)..][..SQUARE]);
                }
                for (at, row) in rows.enumerate() {
                    let line: [_; SQUARE] = std::array::from_fn(|column| square[column][at]);
                    // SAFETY: these adjacent elements are within the plane, and need no alignment.
                    unsafe { to(row, left).cast::<[[u8; N]; SQUARE]>().write(line) }
                }
            } else {
                for row in rows {
                    for column in columns.clone() {
                        // SAFETY: this element is within the plane, and needs no alignment.
                        unsafe { to(row, column).write(values[from(row, column)]) }
                    }
                }
            }
        }
    }
}
