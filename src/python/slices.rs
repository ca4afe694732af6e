//! NumPy's basic indexing, for many tensors at once.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PySlice, PyTuple};
use smallvec::SmallVec;

use super::arrays::{Array, is_numpy_integer, matrix};
use super::columns::{Matrix, malformed};
use crate::memory::filled;

type Items<'py> = SmallVec<[Bound<'py, PyAny>; 4]>;
/// A start, a step and a count.
pub(super) type Span = [i64; 3];

/// The items of an index. A bare `None` has none, and so takes everything.
pub(super) fn items_of(index: Bound<'_, PyAny>) -> Items<'_> {
    match index.cast_into::<PyTuple>() {
        Ok(tuple) => tuple.iter().collect(),
        Err(other) => Items::from_iter(Some(other.into_inner()).filter(|item| !item.is_none())),
    }
}

/// Narrow each axis's span by an index, and give the result's axes, with -1 for a new one.
/// `None` if the index is wrong, or has items of other types than the usual.
pub(super) fn narrow(items: &Items, spans: &mut [Span]) -> Option<SmallVec<[i64; 8]>> {
    let dots = items.iter().filter(|item| item.is_instance_of::<PyEllipsis>()).count();
    let taken = items.len() - dots - items.iter().filter(|item| item.is_none()).count();
    let spare = spans.len().checked_sub(taken).filter(|_| dots < 2)?;
    let (mut axis, mut axes) = (0, SmallVec::new());
    for item in items {
        if item.is_none() {
            axes.push(-1);
        } else if item.is_instance_of::<PyEllipsis>() {
            axes.extend(axis as i64..(axis + spare) as i64);
            axis += spare;
        } else if let Ok(slice) = item.cast::<PySlice>() {
            let found = slice.indices(spans[axis][2].try_into().ok()?).ok()?;
            let (start, step, count) = (found.start as i64, found.step as i64, found.slicelength);
            spans[axis] =
                [if count > 0 { start } else { 0 }, if count > 1 { step } else { 1 }, count as i64];
            axes.push(axis as i64);
            axis += 1;
        } else {
            let usual = item.is_instance_of::<PyInt>() || is_numpy_integer(item);
            let position =
                (usual && !item.is_instance_of::<PyBool>()).then(|| item.extract().ok())??;
            let length = spans[axis][2];
            spans[axis] = [
                (-length..length).contains(&position).then(|| i64::rem_euclid(position, length))?,
                1,
                1,
            ];
            axis += 1;
        }
    }
    axes.extend(axis as i64..spans.len() as i64);
    Some(axes)
}

/// A column for each index: its kind, the result's number of axes, the starts, steps and counts,
/// and the result's axes. The kind is 0 if those are the stored ones, 2 if the index is unusual,
/// and otherwise 1.
#[pyfunction]
pub(super) fn boxes<'py>(
    indices: &Bound<'py, PyList>,
    shape: Matrix,
    ndim: Matrix,
) -> PyResult<Array<'py>> {
    let [axes, count] = shape.size;
    let new_axes = |index| items_of(index).iter().filter(|item| item.is_none()).count();
    let most = axes + indices.iter().map(new_axes).max().unwrap_or(0);
    let mut cells = filled((2 + 3 * axes + most).checked_mul(count).ok_or_else(malformed)?, -1)?;
    for (at, index) in indices.iter().take(count).enumerate() {
        let mut spans: SmallVec<[Span; 8]> =
            (0..axes).map(|axis| [0, 1, shape.cells.get(axis, at)]).collect();
        let stored = spans.get_mut(..ndim.cells.get(0, at) as usize).ok_or_else(malformed)?;
        let result = narrow(&items_of(index), stored);
        let moved = |axes: &[i64]| !axes.iter().copied().eq(0..stored.len() as i64);
        let head = result.as_ref().map_or([2, 0], |axes| [moved(axes).into(), axes.len() as i64]);
        let spans = (0..3).flat_map(|part| spans.iter().map(move |span| span[part]));
        let column = head.into_iter().chain(spans).chain(result.into_iter().flatten());
        cells[at..].iter_mut().step_by(count).zip(column).for_each(|(cell, value)| *cell = value);
    }
    matrix(indices.py(), (2 + 3 * axes + most, count), |out| out.copy_from_slice(&cells))
}
