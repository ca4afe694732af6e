//! The handover of memory to and from NumPy: allocation, mapping, and outputs.

#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use super::columns::Matrix;
use super::sources::OpenFile;
use super::tables::Table;
use crate::Error;
use crate::convert::Conversion;
use crate::memory::collected;
use crate::read::Tile;
use crate::tensor::{elements, span};

pub(super) type Array<'py> = Bound<'py, PyUntypedArray>;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Advice splits a mapping in two, and Linux allows a process 65,530. Unadvised ones merge.
const MOST_ADVISED: usize = 8192;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// The memory behind an array, which is unmapped with the last view of it.
#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Mapping(#[expect(dead_code, reason = "held for its drop")] MmapRaw);

impl Mapping {
    fn owner(py: Python<'_>, mapping: MmapRaw) -> PyResult<Bound<'_, PyAny>> {
        MAPPINGS.fetch_add(1, Relaxed);
        Ok(Bound::new(py, Self(mapping))?.into_any())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

/// Memory that some Python object owns.
pub(super) struct Owned<'py> {
    owner: Bound<'py, PyAny>,
    data: *mut u8,
    writable: bool,
    /// In bytes. None are given for a row-major array.
    strides: SmallVec<[npy_intp; 4]>,
}

impl<'py> Owned<'py> {
    pub fn new(owner: Bound<'py, PyAny>, data: *mut u8, writable: bool) -> Self {
        Self { owner, data, writable, strides: SmallVec::new() }
    }
}

/// An array over new memory of NumPy's own or over the memory given.
///
/// # Safety
///
/// The memory must hold the whole array, and stay valid for as long as its owner lives.
pub(super) unsafe fn new_array<'py>(
    shape: &[i64],
    dtype: &Bound<'py, PyArrayDescr>,
    mut memory: Option<Owned<'py>>,
) -> PyResult<Array<'py>> {
    let py = dtype.py();
    let dims = shape.iter().map(|&length| npy_intp::try_from(length));
    let mut dims =
        dims.collect::<Result<SmallVec<[_; 4]>, _>>().map_err(|_| Error::out_of_memory())?;
    let data = memory.as_ref().map_or(null_mut(), |memory| memory.data);
    let flags =
        if memory.as_ref().is_some_and(|memory| memory.writable) { NPY_ARRAY_WRITEABLE } else { 0 };
    let strides = match &mut memory {
        Some(Owned { strides, .. }) if strides.len() == dims.len() => strides.as_mut_ptr(),
        _ => null_mut(),
    };
    // SAFETY: the first call takes the new reference to the dtype and copies the sizes, and the
    // second takes the reference to the owner. The caller vouches for the memory.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            dims.len() as _,
            dims.as_mut_ptr(),
            strides,
            data.cast(),
            flags,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if let Some(memory) = memory
            && PY_ARRAY_API.PyArray_SetBaseObject(
                py,
                array.as_ptr().cast(),
                memory.owner.into_ptr(),
            ) != 0
        {
            return Err(PyErr::fetch(py));
        }
        Ok(array.cast_into_unchecked())
    }
}

/// The bytes of an output with this shape.
pub(super) fn byte_size(shape: &[i64], dtype: &Bound<'_, PyArrayDescr>) -> PyResult<usize> {
    if dtype.has_object() || shape.iter().any(|&length| length < 0) {
        return Err(PyValueError::new_err("an output holds numbers, and has no negative size"));
    }
    let size = elements(shape).saturating_mul(dtype.itemsize() as u64);
    Ok(isize::try_from(size).map_err(|_| Error::out_of_memory())? as usize)
}

/// Fresh memory, and the offset in it at which `size` bytes start on a huge page.
///
/// Page faults are most of what filling fresh memory costs. The last part stays in small pages,
/// so that it takes no more memory than it needs.
pub(super) fn huge_mapping(size: usize) -> Option<(MmapRaw, usize)> {
    let mapping = MmapMut::map_anon(size.checked_add(HUGE_PAGE)?).ok()?;
    let skipped = mapping.as_ptr().align_offset(HUGE_PAGE);
    if MAPPINGS.load(Relaxed) < MOST_ADVISED {
        // Only advice: without huge pages the memory is the same.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise_range(memmap2::Advice::HugePage, skipped, size - size % HUGE_PAGE);
    }
    Some((mapping.into(), skipped))
}

/// An array that is quick to fill. Nothing may read it before that.
pub(super) fn allocate<'py>(
    shape: &[i64],
    dtype: &Bound<'py, PyArrayDescr>,
) -> PyResult<Array<'py>> {
    let (size, mut memory) = (byte_size(shape, dtype)?, None);
    if cfg!(target_os = "linux")
        && size >= HUGE_PAGE
        && let Some((mapping, skipped)) = huge_mapping(size)
    {
        let data = mapping.as_mut_ptr().wrapping_add(skipped);
        memory = Some(Owned::new(Mapping::owner(dtype.py(), mapping)?, data, true));
    }
    // SAFETY: `size` bytes of the mapping follow those skipped.
    unsafe { new_array(shape, dtype, memory) }
}

#[pyfunction]
pub(super) fn empty<'py>(
    shape: Vec<i64>,
    dtype: &Bound<'py, PyArrayDescr>,
) -> PyResult<Array<'py>> {
    allocate(&shape, dtype)
}

/// Bytes of a file: read-only, or copy-on-write if `private`. The mapping holds no descriptor.
#[pyfunction]
pub(super) fn map_file(
    py: Python<'_>,
    file: OpenFile,
    start: u64,
    length: usize,
    private: bool,
) -> PyResult<Array<'_>> {
    let mut options = MmapOptions::new();
    options.offset(start).len(length).no_reserve_swap();
    let mapping = if private {
        // SAFETY: Rust never reads the mapping. What a changing file does to it is documented.
        unsafe { options.map_copy(&*file.0) }.map(MmapRaw::from)
    } else {
        options.map_raw_read_only(&*file.0)
    };
    let mapping = mapping.map_err(Error::from)?;
    let data = mapping.as_mut_ptr();
    let memory = Owned::new(Mapping::owner(py, mapping)?, data, private);
    // SAFETY: the mapping has `length` bytes.
    unsafe { new_array(&[length as i64], &numpy::dtype::<u8>(py), Some(memory)) }
}

/// The strings of a table's pickles, where its inline records are.
pub(super) fn heap<'py>(table: &Bound<'py, Table>) -> PyResult<Array<'py>> {
    let heap = &table.get().0.graph.arena.heap;
    let memory = Owned::new(table.clone().into_any(), heap.as_ptr().cast_mut(), false);
    // SAFETY: the table is frozen, so its heap neither moves nor changes. The owner exports no
    // buffer, so NumPy will not make the array writable.
    unsafe { new_array(&[heap.len() as i64], &numpy::dtype::<u8>(table.py()), Some(memory)) }
}

/// A new matrix of 64-bit integers, which starts as zeros and is filled by rows of `width`.
pub(super) fn matrix<'py>(
    py: Python<'py>,
    (height, width): (usize, usize),
    fill: impl FnOnce(&mut [i64]),
) -> PyResult<Array<'py>> {
    let array = allocate(&[height as i64, width as i64], &numpy::dtype::<i64>(py))?;
    let (data, length) = (fields(&array).0.cast::<i64>(), height * width);
    let is_mapped = !array.getattr("base")?.is_none();
    // SAFETY: the array is new, aligned and of this many integers, and nothing else has it yet.
    // A new mapping holds zeros already.
    fill(unsafe {
        data.write_bytes(0, if is_mapped { 0 } else { length });
        std::slice::from_raw_parts_mut(data, length)
    });
    Ok(array)
}

impl<'py> FromPyObject<'_, 'py> for Matrix<'py> {
    type Error = PyErr;

    /// From a matrix of 64-bit integers, or from a vector, which is a matrix of one row.
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let array = object.cast::<PyUntypedArray>()?.to_owned();
        let (size, steps) = match (array.shape(), array.strides()) {
            (&[width], &[step]) => ([1, width], [0, step]),
            (&[height, width], &[down, across]) => ([height, width], [down, across]),
            _ => return Err(PyValueError::new_err("a matrix has one axis or two")),
        };
        let dtype = array.dtype();
        if dtype.kind() != b'i' || dtype.itemsize() != 8 {
            return Err(PyValueError::new_err("a matrix holds 64-bit integers"));
        }
        Ok(Self { size, cells: Cells { data: fields(&array).0, size, steps, _owner: array } })
    }
}

/// The integers of an array, which are read one at a time and never borrowed.
pub(super) struct Cells<'py> {
    data: *const u8,
    size: [usize; 2],
    steps: [isize; 2],
    _owner: Array<'py>,
}

impl Cells<'_> {
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> i64 {
        assert!(row < self.size[0] && column < self.size[1]);
        let offset = row as isize * self.steps[0] + column as isize * self.steps[1];
        // SAFETY: this is an element of the array, which is alive and holds 64-bit integers.
        unsafe { self.data.offset(offset).cast::<i64>().read_unaligned() }
    }
}

/// A column for each array: its address, whether it is writable, its number of axes, and then
/// its sizes and its strides, each padded to the most axes.
#[pyfunction]
pub(super) fn layouts<'py>(arrays: &Bound<'py, PyList>) -> PyResult<Array<'py>> {
    let (py, count) = (arrays.py(), arrays.len());
    let arrays = collected(arrays.iter().take(count))?;
    let axes = arrays.iter().try_fold(1, |most, array| {
        PyResult::Ok(array.cast::<PyUntypedArray>()?.ndim().max(most))
    })?;
    matrix(py, (3 + 2 * axes, count), |cells| {
        for (at, array) in arrays.iter().flat_map(Bound::cast::<PyUntypedArray>).enumerate() {
            let (data, writable) = fields(array);
            let head = [data.addr() as i64, writable.into(), array.ndim() as i64];
            let shape = (0..axes).map(|axis| array.shape().get(axis).map_or(1, |&n| n as i64));
            let strides = (0..axes).map(|axis| array.strides().get(axis).map_or(0, |&n| n as i64));
            for (row, value) in head.into_iter().chain(shape).chain(strides).enumerate() {
                cells[row * count + at] = value;
            }
        }
    })
}

/// A view within an array of bytes, and as writable as that, unless it is empty, out of bounds,
/// or at an address that is no multiple of `alignment`.
pub(super) fn view<'py>(
    bytes: &Array<'py>,
    start: i64,
    (shape, strides): (&[i64], &[i64]),
    dtype: &Bound<'py, PyArrayDescr>,
    alignment: usize,
) -> PyResult<Option<Array<'py>>> {
    let ((data, writable), width) = (fields(bytes), dtype.itemsize());
    let within =
        span(start, shape, strides, width).is_some_and(|span| span.end <= bytes.len() as u64);
    let data = data.wrapping_add(start as usize);
    if !within
        || !bytes.is_c_contiguous()
        || dtype.has_object()
        || !data.addr().is_multiple_of(alignment)
    {
        return Ok(None);
    }
    // An axis of length 1 keeps its stride too, unless that is absurd.
    let step = |(&length, &stride): (&i64, &i64)| {
        let kept = length > 1 || (0..1 << 40).contains(&stride);
        if kept { (stride * width as i64) as npy_intp } else { 0 }
    };
    let strides = shape.iter().zip(strides).map(step).collect();
    let memory = Owned { strides, ..Owned::new(bytes.clone().into_any(), data, writable) };
    // SAFETY: the view's elements were just found to lie within the array that owns it.
    unsafe { new_array(shape, dtype, Some(memory)) }.map(Some)
}

/// Whether an object is one of NumPy's integer scalars.
pub(super) fn is_numpy_integer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, NumPy's types are static, and the interpreter is attached.
    unsafe {
        let integer = npyffi::get_type_object(object.py(), NpyTypes::PyIntegerArrType_Type);
        pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), integer) != 0
    }
}

/// Whether an array is writable, row-major and of this shape.
pub(super) fn is_writable_block(array: &Array, shape: &[i64]) -> bool {
    let has_shape = array.shape().iter().map(|&length| length as i64).eq(shape.iter().copied());
    has_shape && array.is_c_contiguous() && fields(array).1
}

/// An array's first byte, and whether it may be written.
fn fields(array: &Array) -> (*mut u8, bool) {
    // SAFETY: the pointer is to a live array, and the interpreter is attached.
    let fields = unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    (fields.data.cast(), fields.flags & NPY_ARRAY_WRITEABLE != 0)
}

/// The tile that fills a box of an array, from `corner` on, with a view of the box's shape.
///
/// # Safety
///
/// The box's elements must be distinct, and used by nothing else during `'a`. What they held is
/// lost.
pub(super) unsafe fn output<'a>(
    array: &'a Array<'_>,
    corner: &[i64],
    conversion: Conversion,
    offset: u64,
    shape: &[i64],
    strides: &[i64],
) -> PyResult<Option<Tile<'a>>> {
    let (mut data, writable) = fields(array);
    let dtype = array.dtype();
    let mut fits = [corner, shape, strides].iter().all(|axes| axes.len() == array.ndim())
        && dtype.itemsize() == conversion.to.width()
        && !dtype.has_object();
    let axes = array.shape().iter().zip(array.strides());
    for ((&start, &length), (&whole, &step)) in corner.iter().zip(shape).zip(axes) {
        fits &= start >= 0 && length >= 0 && start as u64 + length as u64 <= whole as u64;
        data = data.wrapping_offset((start as isize).wrapping_mul(step));
    }
    if !fits || !writable {
        return Err(PyValueError::new_err("an output does not fit its view, or is read-only"));
    }
    // SAFETY: the box was just found to lie in the array, which is writable and lives during `'a`.
    // NumPy leaves new memory uninitialized, and a tile's must not be. To the compiler the empty
    // assembly is code that has written arbitrary bytes to the box, which costs no pass over it.
    // The caller vouches for the rest.
    Ok(unsafe {
        std::arch::asm!("/* {} */", in(reg) data, options(nostack, preserves_flags));
        Tile::new(data, array.strides().iter().copied(), conversion, offset, shape, strides)
    })
}
