//! Memory for many small arrays at once.
//!
//! From `malloc`, each page of theirs would be a fault of its own. Here they share huge pages, in
//! slabs that are given back one by one: keeping an array keeps only its slab.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Once};

use memmap2::{Advice, MmapRaw, UncheckedAdvice};
use numpy::PyArrayDescr;
use pyo3::prelude::*;

use super::arrays::{Array, HUGE_PAGE, Owned, byte_size, huge_mapping, new_array};

/// Arrays share a slab only as far as this size.
const SLAB: usize = 64 << 10;
const ALIGNMENT: usize = 64;

struct Region {
    mapping: MmapRaw,
    opened: Once,
}

#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Slab {
    region: Arc<Region>,
    pages: Range<usize>,
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Region { mapping, opened } = &*self.region;
        // Otherwise the kernel would in time fill the holes with huge pages again.
        opened.call_once(|| _ = mapping.advise(Advice::NoHugePage));
        // SAFETY: these whole pages are this slab's alone, and its last array is gone.
        _ = unsafe {
            mapping.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                self.pages.start,
                self.pages.len(),
            )
        };
    }
}

/// Hands out arrays of the sizes that it was made for, in that order.
pub(super) struct Slabs<'py> {
    region: Arc<Region>,
    skipped: usize,
    /// Where each slab still to be started ends.
    ends: std::vec::IntoIter<usize>,
    current: Option<Bound<'py, PyAny>>,
    free: Range<usize>,
}

fn is_small(size: usize) -> bool {
    (1..HUGE_PAGE).contains(&size)
}

impl<'py> Slabs<'py> {
    /// `None` if the small arrays are too few to fill a huge page.
    pub fn new(sizes: impl Iterator<Item = usize>) -> Option<Self> {
        // SAFETY: it only reads a setting.
        let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
        let (mut ends, mut start, mut at) = (Vec::new(), 0, 0_usize);
        for size in sizes.filter(|&size| is_small(size)) {
            if at > start && at - start + size > SLAB && at.next_multiple_of(page) - at < size {
                start = at.next_multiple_of(page);
                ends.try_reserve(2).ok()?;
                ends.push(start);
                at = start;
            }
            at = at.checked_add(size.next_multiple_of(ALIGNMENT))?;
        }
        let total = at.checked_next_multiple_of(page).filter(|&total| total >= HUGE_PAGE)?;
        ends.push(total);
        let (mapping, skipped) = huge_mapping(total)?;
        let region = Arc::new(Region { mapping, opened: Once::new() });
        Some(Self { region, skipped, ends: ends.into_iter(), current: None, free: 0..0 })
    }

    /// The next array, unless it is not a small one. Nothing may read it before it is filled.
    pub fn take(
        &mut self,
        shape: &[i64],
        dtype: &Bound<'py, PyArrayDescr>,
    ) -> PyResult<Option<Array<'py>>> {
        let size = byte_size(shape, dtype)?;
        if is_small(size)
            && self.free.len() < size
            && let Some(end) = self.ends.next()
        {
            self.free = self.free.end..end;
            let pages = self.skipped + self.free.start..self.skipped + end;
            self.current = Some(
                Bound::new(dtype.py(), Slab { region: self.region.clone(), pages })?.into_any(),
            );
        }
        let Some(slab) =
            self.current.as_ref().filter(|_| is_small(size) && size <= self.free.len())
        else {
            return Ok(None);
        };
        let data = self.region.mapping.as_mut_ptr().wrapping_add(self.skipped + self.free.start);
        self.free.start += size.next_multiple_of(ALIGNMENT);
        // SAFETY: the bytes were free, and lie within the slab that owns them.
        unsafe { new_array(shape, dtype, Some(Owned::new(slab.clone(), data, true))) }.map(Some)
    }
}
