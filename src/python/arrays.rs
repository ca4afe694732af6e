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
use smallvec::SmallVec;

use super::sources::OpenFile;
use super::tables::Table;
use crate::Error;
use crate::convert::Conversion;
use crate::read::Tile;
use crate::tensor::{elements, reach};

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

/// A read-only view within an array of bytes, unless it is empty, misaligned or out of bounds.
pub(super) fn view<'py>(
    bytes: &Array<'py>,
    start: u64,
    shape: &[i64],
    strides: &[i64],
    dtype: &Bound<'py, PyArrayDescr>,
) -> PyResult<Option<Array<'py>>> {
    let width = dtype.itemsize() as u64;
    let extent = reach(shape, strides).saturating_mul(width);
    let inside = bytes.is_c_contiguous() && start.saturating_add(extent) <= bytes.len() as u64;
    let data = fields(bytes).0.wrapping_add(start as usize);
    if extent == 0 || !inside || !data.addr().is_multiple_of(dtype.alignment()) {
        return Ok(None);
    }
    // An axis of length 1 keeps its stride too, unless that is absurd.
    let step = |(&length, &stride): (&i64, &i64)| {
        let kept = length > 1 || (0..1 << 40).contains(&stride);
        if kept { (stride * width as i64) as npy_intp } else { 0 }
    };
    let strides = shape.iter().zip(strides).map(step).collect();
    let memory = Owned { strides, ..Owned::new(bytes.clone().into_any(), data, false) };
    // SAFETY: the view's extent was just found to lie within the array that owns it.
    unsafe { new_array(shape, dtype, Some(memory)) }.map(Some)
}

/// An array's first byte, and whether it may be written.
fn fields(array: &Array) -> (*mut u8, bool) {
    // SAFETY: the pointer is to a live array, and the interpreter is attached.
    let fields = unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    (fields.data.cast(), fields.flags & NPY_ARRAY_WRITEABLE != 0)
}

/// The tile that fills an array from a view of the same shape.
pub(super) fn output<'a>(
    array: &'a Array<'_>,
    conversion: Conversion,
    offset: u64,
    shape: &[i64],
    strides: &[i64],
) -> PyResult<Option<Tile<'a>>> {
    let (data, writable) = fields(array);
    let dtype = array.dtype();
    let fits = array.shape().iter().map(|&length| length as i64).eq(shape.iter().copied())
        && strides.len() == shape.len()
        && dtype.itemsize() == conversion.to.width()
        && !dtype.has_object();
    if !fits || !writable {
        return Err(PyValueError::new_err("an output does not fit its view, or is read-only"));
    }
    // SAFETY: these are the array's own elements, which are writable and live during `'a`. The
    // package has checked that no two of a call's outputs share any. As with every NumPy function
    // that releases the interpreter, its caller must leave them alone until it returns.
    Ok(unsafe {
        Tile::new(data, array.strides().iter().copied(), conversion, offset, shape, strides)
    })
}
