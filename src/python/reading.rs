//! Running a plan that is given as columns.

#![allow(unsafe_code)]

use std::ops::Range;

use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use smallvec::SmallVec;

use super::arrays::{self, Array};
use super::calls::{attach, call};
use super::columns::{Axes, Field, Matrix, Tensors, dtype_coded, malformed};
use super::slices::{Span, items_of, narrow};
use super::sources::{Engaged, Handle, Lent};
use super::{exception, list, passing_through};
use crate::Error;
use crate::convert::Conversion;
use crate::memory::{Watch, collected, filled};
use crate::read::{self, Check, Tile, Work};
use crate::record::{DEFLATED, Record};
use crate::tensor::{MAX_AXES, elements, span};

/// Below this, releasing the interpreter costs more than a CRC does.
const LONG_CRC: usize = 64 << 10;

type List<'py> = Bound<'py, PyList>;
/// The CRCs under way, by record: how far each has got, and its value.
type Sums<'py> = Bound<'py, PyDict>;

/// `pthrs._table.plan.Plan`.
pub(super) struct Plan<'py> {
    outputs: Matrix<'py>,
    dtypes: List<'py>,
    copies: Tensors<'py>,
    output: Matrix<'py>,
    check: Matrix<'py>,
}

impl<'py> FromPyObject<'_, 'py> for Plan<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (outputs, dtypes, copies, output, check) = object.extract()?;
        Ok(Self { outputs, dtypes, copies, output, check })
    }
}

/// Where a copy's record is: its source, its start and its number. Then the copy's position.
type Key = (i64, i64, i64, usize);

impl<'py> Plan<'py> {
    fn shape<'a>(&self, output: usize, room: &'a mut Axes) -> &'a [i64] {
        let axes = (self.outputs.cells.get(1, output) as usize).min(MAX_AXES);
        self.outputs.dims(2..2 + axes, output, room)
    }

    fn dtype(&self, output: usize) -> PyResult<Bound<'py, PyArrayDescr>> {
        Ok(self.dtypes.get_item(self.outputs.cells.get(0, output) as usize)?.cast_into()?)
    }

    /// The first copy that is for this output or a later one.
    fn first_copy(&self, output: usize) -> usize {
        let is_earlier = |at| self.output.cells.get(0, at) < output as i64;
        let (mut low, mut high) = (0, self.copies.len());
        // Most plans have one copy for each output.
        if (1..high).contains(&output) && is_earlier(output - 1) && !is_earlier(output) {
            return output;
        }
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if is_earlier(middle) { (middle + 1, high) } else { (low, middle) };
        }
        low
    }

    /// The arrays given, and new ones for the rest.
    fn arrays(&self, outputs: Range<usize>, given: Option<List<'py>>) -> PyResult<Vec<Array<'py>>> {
        let room = &mut [0; MAX_AXES];
        let given = |at| {
            given
                .as_ref()
                .map_or(Ok(None), |given| given.get_item(at)?.extract().map_err(PyErr::from))
        };
        #[cfg(target_os = "linux")]
        let mut slabs = if outputs.len() > 1 {
            let mut sizes = filled(outputs.len(), 0)?;
            for (at, output) in outputs.clone().enumerate() {
                if given(at)?.is_none() {
                    let width = dtype_coded(self.outputs.cells.get(0, output))?.width();
                    sizes[at] = (elements(self.shape(output, room)) as usize).saturating_mul(width);
                }
            }
            super::slabs::Slabs::new(sizes.into_iter())
        } else {
            None
        };
        let mut arrays = Vec::new();
        arrays.try_reserve_exact(outputs.len()).map_err(Error::from)?;
        for (at, output) in outputs.enumerate() {
            let mut array: Option<Array> = given(at)?;
            if array.is_none() {
                let (shape, dtype) = (self.shape(output, room), self.dtype(output)?);
                #[cfg(target_os = "linux")]
                if let Some(slabs) = &mut slabs {
                    array = slabs.take(shape, &dtype)?;
                }
                array = Some(array.map_or_else(|| arrays::allocate(shape, &dtype), Ok)?);
            }
            arrays.extend(array);
        }
        Ok(arrays)
    }

    /// The stretch of a record's CRC that its copies ask for, beyond what is done.
    fn check(&self, keys: &[Key], record: &Record, sums: Option<&Sums>) -> PyResult<Option<Check>> {
        let furthest = keys.iter().map(|key| self.check.cells.get(0, key.3)).max();
        let Some(end @ 0..) = furthest else { return Ok(None) };
        let sum = sums.filter(|sums| !sums.is_empty()).map(|sums| sums.get_item(keys[0].2));
        let (start, crc) = sum.transpose()?.flatten().map_or(Ok((0, 0)), |sum| sum.extract())?;
        if record.method == DEFLATED {
            return Ok(Some(Check::whole(record)));
        }
        let end = (end as u64).max(start).min(record.size);
        Ok(Some(Check { start: start.min(end), end, crc }))
    }

    /// A copy's tile, unless it has no elements.
    ///
    /// # Safety
    ///
    /// The elements that it fills must be distinct, and used by nothing else during `'a`.
    unsafe fn tile<'a>(
        &self,
        at: usize,
        array: &'a Array,
        size: u64,
        room: &mut [Axes; 3],
    ) -> PyResult<Option<Tile<'a>>> {
        let get = |field| self.copies.get(field, at);
        let [shape, strides, corner] = self.copies.axes(at, room)?;
        if shape.contains(&0) {
            return Ok(None);
        }
        let target = self.outputs.cells.get(0, self.output.cells.get(0, at) as usize);
        let (from, to) = (dtype_coded(get(Field::DType))?, dtype_coded(target)?.unquantized());
        let within = span(get(Field::Offset), shape, strides, from.width());
        if within.is_none_or(|within| within.end > size) {
            return Err(malformed());
        }
        let conversion = Conversion::new(from, to, get(Field::BigEndian) != 0)?;
        // SAFETY: the caller's promise.
        unsafe {
            arrays::output(array, corner, conversion, get(Field::Offset) as u64, shape, strides)
        }
    }
}

/// `pthrs._backends.protocol.Backend.execute`.
///
/// # Safety
///
/// No two copies may fill the same memory, nor any fill a source's, and the elements of an array
/// that is given must be distinct. As with every NumPy function that releases the interpreter,
/// other threads must leave those arrays alone until it returns.
#[pyfunction]
pub(super) unsafe fn execute<'py>(
    plan: Plan<'py>,
    first: usize,
    last: usize,
    given: Option<List<'py>>,
    sums: Option<Sums<'py>>,
    threads: usize,
    progress: Option<Py<PyAny>>,
) -> PyResult<(List<'py>, List<'py>, List<'py>, Vec<usize>)> {
    let (py, watch) = (plan.dtypes.py(), Watch::new());
    let arrays = plan.arrays(first..last, given)?;
    let mut keys: Vec<Key> =
        collected((plan.first_copy(first)..plan.first_copy(last)).map(|at| {
            let get = |field| plan.copies.get(field, at);
            (get(Field::Source), get(Field::Start), get(Field::Record), at)
        }))?;
    keys.sort_unstable();
    let groups = collected(keys.chunk_by(|a, b| (a.0, a.1, a.2) == (b.0, b.1, b.2)))?;
    let (mut records, mut works, mut handles) = (Vec::new(), Vec::new(), Vec::new());
    records.try_reserve_exact(groups.len()).map_err(Error::from)?;
    works.try_reserve_exact(groups.len()).map_err(Error::from)?;
    for keys in &groups {
        records.push(plan.copies.record(keys[0].3)?);
        watch.check()?;
    }

    let (mut in_hand, room) = (None, &mut [[0; MAX_AXES]; 3]);
    for (keys, record) in groups.iter().zip(&records) {
        if in_hand.replace(keys[0].0) != Some(keys[0].0) {
            let source = plan.copies.sources.get_item(keys[0].0 as usize)?;
            handles.try_reserve(1).map_err(Error::from)?;
            handles.push(Engaged::new(source)?);
        }
        let mut tiles = SmallVec::new();
        tiles.try_reserve(keys.len()).map_err(|_| Error::out_of_memory())?;
        for &(.., at) in *keys {
            let output = (plan.output.cells.get(0, at) as usize).wrapping_sub(first);
            let array = arrays.get(output).ok_or_else(malformed)?;
            // SAFETY: the caller's promise, and each copy is met once.
            let tile = unsafe { plan.tile(at, array, record.size, room) }?;
            tiles.extend(tile.map(|tile| tile.of_output(first + output)));
            watch.check()?;
        }
        let check = plan.check(keys, record, sums.as_ref())?;
        works.push(Work { source: handles.len() - 1, record, tiles, check });
    }

    let mut observe = |fraction: f64| {
        attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |report| call(report.bind(py), (fraction,)).map(drop))
        })
        .map_err(passing_through)
    };
    let sources = collected(handles.iter().map(Engaged::for_engine))?;
    let report = py.detach(|| read::execute(&sources, &mut works, threads, &mut observe))?;
    for (position, crc) in report.sums {
        let reached = works[position].check.map(|check| check.end);
        sums.as_ref().ok_or_else(malformed)?.set_item(groups[position][0].2, (reached, crc))?;
    }
    let doubtful = handles.iter().filter_map(Engaged::doubtful);
    let failures = report.failures.into_iter();
    let failures =
        failures.map(|(position, error)| Ok((groups[position][0].2, exception(py, error))));
    let arrays = list(py, arrays.iter().map(Ok))?;
    Ok((arrays, list(py, failures)?, list(py, doubtful.map(Ok))?, report.overflowed))
}

/// The elements of a record that an index selects of a tensor.
struct Selected {
    offset: i64,
    shape: SmallVec<[i64; 8]>,
    strides: SmallVec<[i64; 8]>,
}

/// `None` if the index is wrong or unusual.
fn select(tensors: &Tensors, slot: usize, index: Bound<PyAny>) -> PyResult<Option<Selected>> {
    let room = &mut [[0; MAX_AXES]; 3];
    let [sizes, strides, _] = tensors.axes(slot, room)?;
    let mut spans: SmallVec<[Span; 8]> = sizes.iter().map(|&size| [0, 1, size]).collect();
    let Some(axes) = narrow(&items_of(index), &mut spans) else { return Ok(None) };
    let width = dtype_coded(tensors.get(Field::DType, slot))?.width() as i64;
    // An empty tensor may have any strides. The others' lie within a record, so cannot wrap.
    let mut offset = tensors.get(Field::Offset, slot);
    for (&[start, ..], &stride) in spans.iter().zip(strides) {
        offset = offset.wrapping_add(start.wrapping_mul(stride).wrapping_mul(width));
    }
    let mut selected = Selected { offset, shape: SmallVec::new(), strides: SmallVec::new() };
    for axis in axes {
        let (count, stride) = match usize::try_from(axis) {
            Ok(axis) => (spans[axis][2], strides[axis].wrapping_mul(spans[axis][1])),
            Err(_) => (1, 0),
        };
        selected.shape.push(count);
        selected.strides.push(stride);
    }
    Ok(Some(selected))
}

/// The most axes that every version of NumPy allows.
const NUMPY_AXES: usize = 32;

/// `pthrs._backends.protocol.Backend.read_tensor`.
///
/// # Safety
///
/// As for [`execute`], if the target is an array.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "a record would cost a call of its own")]
pub(super) unsafe fn read_tensor<'py>(
    tensors: Tensors<'py>,
    slot: usize,
    index: Bound<'py, PyAny>,
    code: i64,
    target: Bound<'py, PyAny>,
    check_from: u64,
    max_bytes: u64,
    threads: usize,
) -> PyResult<Option<(Array<'py>, bool)>> {
    let py = index.py();
    let Some(Selected { offset, shape, strides }) = select(&tensors, slot, index)? else {
        return Ok(None);
    };
    let (from, to) = (dtype_coded(tensors.get(Field::DType, slot))?, dtype_coded(code)?);
    let count = elements(&shape);
    if count == 0 || shape.len() > NUMPY_AXES || count.saturating_mul(to.width() as u64) > max_bytes
    {
        return Ok(None);
    }
    let record = tensors.record(slot)?;
    let within = span(offset, &shape, &strides, from.width());
    let within = within.filter(|within| within.end <= record.size).ok_or_else(malformed)?;
    let held = (within.end - within.start).min(count.saturating_mul(from.width() as u64));
    let check = (record.crc != 0 && held >= check_from).then(|| Check::whole(&record));

    let conversion = Conversion::new(from, to, tensors.get(Field::BigEndian, slot) != 0)?;
    let array = match target.cast_into::<PyUntypedArray>() {
        Ok(given) if arrays::is_writable_block(&given, &shape) => given,
        Ok(_) => return Ok(None),
        Err(other) => arrays::allocate(&shape, other.into_inner().cast()?)?,
    };
    let corner = &[0; NUMPY_AXES][..shape.len()];
    // SAFETY: the array is row-major, so its elements are distinct. The caller vouches for the rest.
    let tile =
        unsafe { arrays::output(&array, corner, conversion, offset as u64, &shape, &strides) }?;
    let source = tensors.sources.get_item(tensors.get(Field::Source, slot) as usize)?;
    let source = Engaged::new(source)?;
    let sources = [source.for_engine()];
    let mut works = [Work { source: 0, record: &record, tiles: tile.into_iter().collect(), check }];
    let mut observe = |_| attach(|py| py.check_signals()).map_err(passing_through);
    let report = py.detach(|| read::execute(&sources, &mut works, threads, &mut observe))?;
    drop(works);
    if let Some(source) = source.doubtful() {
        call(&source.getattr("check_unchanged")?, ())?;
    }
    let is_sound = report.failures.is_empty() && report.overflowed.is_empty();
    Ok(is_sound.then_some((array, check.is_some())))
}

/// `pthrs._backends.protocol.Backend.map_views`.
#[pyfunction]
pub(super) fn map_views<'py>(
    plan: Plan<'py>,
    chosen: Matrix,
    source: Handle,
    mapping: Array<'py>,
    low: u64,
    by_element: bool,
) -> PyResult<List<'py>> {
    let (py, copies) = (mapping.py(), &plan.copies);
    let chosen = collected((0..chosen.size[1]).map(|at| chosen.cells.get(0, at) as usize))?;
    let mut records = Vec::new();
    records.try_reserve_exact(chosen.len()).map_err(Error::from)?;
    chosen.iter().try_for_each(|&at| copies.record(at).map(|record| records.push(record)))?;
    let starts = py.detach(|| collected(records.iter().map(|r| r.content_start(&source).ok())))?;
    let room = &mut [[0; MAX_AXES]; 3];
    let view = |(&at, start): (&usize, Option<u64>)| {
        let Some(start) = start.and_then(|start| start.checked_sub(low)) else { return Ok(None) };
        let [shape, strides, _] = copies.axes(at, room)?;
        let stored = dtype_coded(copies.get(Field::DType, at))?;
        let alignment = if by_element { stored.width() } else { stored.component_width() };
        let start = (start as i64).saturating_add(copies.get(Field::Offset, at));
        let dtype = plan.dtype(plan.output.cells.get(0, at) as usize)?;
        arrays::view(&mapping, start, (shape, strides), &dtype, alignment)
    };
    list(py, chosen.iter().zip(starts).map(view))
}

/// Where the content of the first record starts.
#[pyfunction]
pub(super) fn content_start(py: Python<'_>, source: Handle, records: Tensors) -> PyResult<u64> {
    let record = records.record(0)?;
    Ok(py.detach(|| record.content_start(&source))?)
}

#[pyfunction]
pub(super) fn crc32(py: Python<'_>, data: Lent, value: u32) -> u32 {
    let (bytes, mut crc) = (data.bytes(), crc32fast::Hasher::new_with_initial(value));
    if bytes.len() < LONG_CRC {
        crc.update(bytes)
    } else {
        py.detach(|| crc.update(bytes))
    }
    crc.finalize()
}
