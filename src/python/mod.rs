//! The Python binding: it converts arguments, releases the interpreter and maps errors.
//! `python/pthrs/_backends/rust.py` is its only caller.

#[cfg(target_os = "linux")]
mod allocator;
mod arrays;
mod calls;
mod columns;
mod excerpts;
mod graph;
mod reading;
#[cfg(target_os = "linux")]
mod reserve;
#[cfg(target_os = "linux")]
mod slabs;
mod slices;
mod sources;
mod tables;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::Error;
use crate::convert::Kernel;

pyo3::import_exception!(pthrs._base.errors, NotACheckpointError);
pyo3::import_exception!(pthrs._base.errors, CorruptCheckpointError);
pyo3::import_exception!(pthrs._base.errors, UnsupportedError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::NotACheckpoint(text) => NotACheckpointError::new_err(text),
            Error::Corrupt(text) => CorruptCheckpointError::new_err(text),
            Error::Unsupported(text) => UnsupportedError::new_err(text),
            Error::Limit { field, limit, what } => calls::attach(|py| {
                let made = py
                    .import("pthrs._base.limits")
                    .and_then(|m| calls::call(&m.getattr("exceeded")?, (field, limit, what)));
                made.map_or_else(|error| error, PyErr::from_value)
            }),
            Error::Io(error) => match error.raw_os_error() {
                // With its number, so that Python picks the subclass and fills in `errno`.
                Some(number) if cfg!(unix) => {
                    pyo3::exceptions::PyOSError::new_err((number, error.to_string()))
                }
                _ => error.into(),
            },
        }
    }
}

/// An exception that must stop the work, and come out of the call as it is.
fn passing_through(error: PyErr) -> Error {
    std::io::Error::other(error).into()
}

fn exception(py: Python<'_>, error: Error) -> Py<PyAny> {
    PyErr::from(error).into_value(py).into_any()
}

/// The attributes that every read asks for.
#[derive(Clone, Copy)]
enum Name {
    Data,
    Handle,
    Native,
    Sources,
    Stamp,
    Text,
    Tuning,
}

fn name(py: Python<'_>, name: Name) -> &Bound<'_, PyString> {
    static NAMES: PyOnceLock<[Py<PyString>; 7]> = PyOnceLock::new();
    let names = ["data", "handle", "native", "sources", "stamp", "text", "tuning"];
    NAMES.get_or_init(py, || names.map(|name| PyString::intern(py, name).unbind()))[name as usize]
        .bind(py)
}

/// As `PyBytes::new`, but running out of memory is an error.
fn bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |copy| {
        copy.copy_from_slice(bytes);
        Ok(())
    })
}

/// As `PyList::new`, but running out of memory is an error.
fn list<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    mut items: impl Iterator<Item = PyResult<T>>,
) -> PyResult<Bound<'py, PyList>> {
    let list = PyList::empty(py);
    items.try_for_each(|item| list.append(item?))?;
    Ok(list)
}

/// Text in which lone surrogates are allowed.
fn text<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyString>> {
    PyString::from_bytes(py, bytes).or_else(|_| {
        PyString::from_encoded_object(
            &self::bytes(py, bytes)?.into_any(),
            Some(c"utf-8"),
            Some(c"surrogatepass"),
        )
    })
}

/// Set up all that would otherwise be set up on first use, behind a lock. A child forked while
/// another thread held such a lock would wait for it for ever.
fn initialize(py: Python<'_>) -> PyResult<()> {
    py.get_type::<NotACheckpointError>();
    py.get_type::<CorruptCheckpointError>();
    py.get_type::<UnsupportedError>();
    py.get_type::<pyo3::panic::PanicException>();
    py.get_type::<arrays::Mapping>();
    #[cfg(target_os = "linux")]
    py.get_type::<slabs::Slab>();
    arrays::allocate(&[0], &numpy::dtype::<u8>(py))?;
    name(py, Name::Handle);
    foldhash::SharedSeed::global_random();
    crate::convert::initialize();
    Ok(())
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::arrays::{empty, layouts, map_file};
    #[pymodule_export]
    use super::columns::parse_safetensors;
    #[pymodule_export]
    use super::excerpts::{browse, excerpt};
    #[pymodule_export]
    use super::reading::{content_start, crc32, execute, map_views, read_tensor};
    #[pymodule_export]
    use super::slices::boxes;
    #[pymodule_export]
    use super::tables::{Archive, Table, listed_archive, parse_stream, tar_archive, zip_archive};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::initialize(module.py())
    }

    #[pyfunction]
    fn simd() -> &'static str {
        super::Kernel::best().name
    }
}
