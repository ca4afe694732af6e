//! Python's files, buffers and readers, as sources.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt};

use super::{CorruptCheckpointError, passing_through};
use crate::source::{Source, Span};
use crate::{Error, Result};

/// A file that Python has open, and keeps open for the length of the call.
pub(super) struct OpenFile(pub ManuallyDrop<File>);

impl FromPyObject<'_, '_> for OpenFile {
    type Error = PyErr;

    fn extract(number: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // SAFETY: the caller holds the file open during the call, and it is never closed here.
        #[cfg(unix)]
        let file = unsafe { <File as std::os::fd::FromRawFd>::from_raw_fd(number.extract()?) };
        // SAFETY: as above.
        #[cfg(windows)]
        let file = unsafe {
            <File as std::os::windows::io::FromRawHandle>::from_raw_handle(
                number.extract::<isize>()? as _,
            )
        };
        Ok(Self(ManuallyDrop::new(file)))
    }
}

/// Contiguous bytes that Python has lent.
pub(super) struct Lent(PyBuffer<u8>);

impl FromPyObject<'_, '_> for Lent {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(&object)?;
        if buffer.is_c_contiguous() {
            Ok(Self(buffer))
        } else {
            Err(PyValueError::new_err("the bytes are not contiguous"))
        }
    }
}

impl Lent {
    pub fn bytes(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the export pins this many contiguous bytes while `self` lives. They are only
            // ever copied or summed, so a caller who writes to them meanwhile gets wrong values
            // but cannot steer an access.
            length => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), length) },
        }
    }
}

pub(super) enum PySource {
    File(OpenFile),
    Buffer(Lent),
    /// An object whose `read(offset, length)` gives bytes.
    Reader(Py<PyAny>),
}

impl FromPyObject<'_, '_> for PySource {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(if object.is_instance_of::<PyInt>() {
            Self::File(object.extract()?)
        } else if object.is_instance_of::<numpy::PyUntypedArray>() {
            Self::Buffer(object.extract()?)
        } else {
            Self::Reader(object.to_owned().unbind())
        })
    }
}

impl Source for PySource {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::File(file) => file.0.read_at(offset, buffer),
            Self::Buffer(lent) => Span::whole(lent.bytes()).read_at(offset, buffer),
            Self::Reader(reader) => Python::attach(|py| {
                read_through(reader.bind(py), offset, buffer).map_err(|error| {
                    if error.is_instance_of::<CorruptCheckpointError>(py) {
                        Error::Corrupt(error.value(py).to_string())
                    } else {
                        passing_through(error)
                    }
                })
            }),
        }
    }
}

/// By a copy, since Python could keep a view of the buffer for longer than it lives.
fn read_through(reader: &Bound<'_, PyAny>, offset: u64, buffer: &mut [u8]) -> PyResult<()> {
    let data = reader.call_method1("read", (offset, buffer.len()))?;
    let bytes = data.cast::<PyBytes>()?.as_bytes();
    if bytes.len() != buffer.len() {
        return Err(PyOSError::new_err(
            "the source gave another number of bytes than was asked for",
        ));
    }
    buffer.copy_from_slice(bytes);
    Ok(())
}
