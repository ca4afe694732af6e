//! Python's files, buffers and readers, as sources.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::calls::{Held, attach, call};
use super::{CorruptCheckpointError, Name, name, passing_through};
use crate::read::Tuning;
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

/// What a source's `handle()` gives.
pub(super) enum Handle {
    File(OpenFile, #[expect(dead_code, reason = "it keeps the file open")] Held),
    Buffer(Lent),
    /// An object whose `read(offset, length)` gives bytes.
    Reader(Held),
}

impl FromPyObject<'_, '_> for Handle {
    type Error = PyErr;

    /// From a `Source`.
    fn extract(source: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = source.py();
        let handle = call(&source.getattr(name(py, Name::Handle))?, ())?;
        if handle.is_instance_of::<numpy::PyUntypedArray>() {
            return handle.extract().map(Self::Buffer);
        }
        Ok(match handle.getattr(name(py, Name::Native))?.extract()? {
            Some(file) => Self::File(file, Held::new(handle)),
            None => Self::Reader(Held::new(handle)),
        })
    }
}

impl Source for Handle {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::File(file, _) => file.0.read_at(offset, buffer),
            Self::Buffer(lent) => Span::whole(lent.bytes()).read_at(offset, buffer),
            Self::Reader(reader) => attach(|py| {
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

    fn is_cold(&self, offset: u64) -> bool {
        matches!(self, Self::File(file, _) if file.0.is_cold(offset))
    }

    fn uncached(&self) -> Option<Box<dyn Source + Send>> {
        if let Self::File(file, _) = self { file.0.uncached() } else { None }
    }
}

/// A source whose handle is taken only while a thread is reading from it.
struct Transient(Held);

impl Transient {
    fn handle(&self) -> Result<Handle> {
        attach(|py| self.0.bind(py).extract()).map_err(passing_through)
    }
}

impl Source for Transient {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.handle()?.read_at(offset, buffer)
    }

    fn lease(&self) -> Result<Option<Box<dyn Source>>> {
        Ok(Some(Box::new(self.handle()?)))
    }
}

enum Access {
    Held(Handle),
    Transient(Transient),
}

/// A `Source` that the engine is to read from.
pub(super) struct Engaged<'py> {
    object: Bound<'py, PyAny>,
    access: Access,
    tuning: Tuning,
}

impl<'py> Engaged<'py> {
    pub fn new(object: Bound<'py, PyAny>) -> PyResult<Self> {
        let tuning = object.getattr(name(object.py(), Name::Tuning))?;
        let (block, gap, serial, transient): (u64, u64, bool, bool) = tuning.extract()?;
        let tuning = Tuning { block: block.clamp(1, 1 << 30), gap: gap.min(1 << 30), serial };
        let access = if transient {
            Access::Transient(Transient(Held::new(object.clone())))
        } else {
            Access::Held(object.extract()?)
        };
        Ok(Self { object, access, tuning })
    }

    pub fn for_engine(&self) -> (&dyn Source, Tuning) {
        match &self.access {
            Access::Held(handle) => (handle, self.tuning),
            Access::Transient(source) => (source, self.tuning),
        }
    }

    /// The source, unless it is an open file that still has its `stamp`.
    pub fn doubtful(&self) -> Option<&Bound<'py, PyAny>> {
        #[cfg(unix)]
        if let Access::Held(Handle::File(file, _)) = &self.access
            && let Ok(now) = file.0.metadata()
            && let Ok(stamp) = self.object.getattr(name(self.object.py(), Name::Stamp))
        {
            use std::os::unix::fs::MetadataExt;
            let time = now.mtime().wrapping_mul(1_000_000_000).wrapping_add(now.mtime_nsec());
            if stamp.extract().ok() == Some((now.size(), time, now.ino())) {
                return None;
            }
        }
        Some(&self.object)
    }
}

/// By a copy, since Python could keep a view of the buffer for longer than it lives.
fn read_through(reader: &Bound<'_, PyAny>, offset: u64, buffer: &mut [u8]) -> PyResult<()> {
    let data = call(&reader.getattr("read")?, (offset, buffer.len()))?;
    let bytes = data.cast::<PyBytes>()?.as_bytes();
    if bytes.len() != buffer.len() {
        return Err(PyOSError::new_err(
            "the source gave another number of bytes than was asked for",
        ));
    }
    buffer.copy_from_slice(bytes);
    Ok(())
}
