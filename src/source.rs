//! Bytes that can be read at any offset, from many threads at once.

use std::fs::File;
use std::io::ErrorKind;

use crate::{Error, Result};

pub(crate) type Copying<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]);

pub(crate) trait Source: Sync {
    /// Fill the buffer completely, or fail.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Have `copy` fill the start of the buffer, in order, from the source's own memory, if the
    /// bytes come by way of any. Gives how many it filled.
    fn lend(&self, _offset: u64, _buffer: &mut [u8], _copy: Copying) -> usize {
        0
    }

    /// A source that keeps nothing open gives a thread another, to read from while it needs it.
    fn lease(&self) -> Result<Option<Box<dyn Source>>> {
        Ok(None)
    }

    /// Whether this byte is known to be on a disk and not in its cache.
    fn is_cold(&self, _offset: u64) -> bool {
        false
    }

    /// The same bytes by a way around the cache, which may refuse any read that is not aligned.
    fn uncached(&self) -> Option<Box<dyn Source + Send>> {
        None
    }

    /// The caller has checked the length against the source's size.
    fn read_vec(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_at(offset, grow(&mut bytes, length)?)?;
        Ok(bytes)
    }
}

/// Add zeros to a buffer, and give them. The length came from a file, so this may fail.
pub(crate) fn grow(bytes: &mut Vec<u8>, length: u64) -> Result<&mut [u8]> {
    let (old, length) = (bytes.len(), usize::try_from(length).map_err(|_| Error::out_of_memory())?);
    bytes.try_reserve(length)?;
    bytes.resize(old + length, 0);
    Ok(&mut bytes[old..])
}

/// Part of a source that is already in memory, at its original offsets.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
}

impl<'a> Span<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { start: 0, bytes }
    }

    #[inline]
    pub fn slice(&self, offset: u64, length: u64) -> Result<&'a [u8]> {
        let within = || {
            let at = usize::try_from(offset.checked_sub(self.start)?).ok()?;
            self.bytes.get(at..)?.get(..usize::try_from(length).ok()?)
        };
        within().ok_or_else(|| Error::cut_short(offset.saturating_add(length)))
    }
}

impl Source for Span<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(self.slice(offset, buffer.len() as u64)?);
        Ok(())
    }
}

impl Source for Vec<u8> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Span::whole(self).read_at(offset, buffer)
    }
}

impl Source for File {
    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            #[cfg(unix)]
            let outcome = std::os::unix::fs::FileExt::read_at(self, buffer, offset);
            #[cfg(windows)]
            let outcome = std::os::windows::fs::FileExt::seek_read(self, buffer, offset);
            match outcome {
                Ok(0) => return Err(Error::cut_short(offset + buffer.len() as u64)),
                Ok(count) => (offset, buffer) = (offset + count as u64, &mut buffer[count..]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn is_cold(&self, offset: u64) -> bool {
        crate::page_cache::lacks(self, offset)
    }

    #[cfg(target_os = "linux")]
    fn uncached(&self) -> Option<Box<dyn Source + Send>> {
        Some(Box::new(crate::page_cache::bypass(self).ok()?))
    }
}

/// A little-endian integer of up to eight bytes.
#[inline]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(wide)
}
