//! Large buffers as mappings of huge pages.
//!
//! A checkpoint of many tensors needs a dozen tables of a few megabytes each. From `malloc`,
//! faulting them in a small page at a time takes about as long as parsing does.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::arrays::HUGE_PAGE;
use super::reserve;

/// From here on, clearing a whole huge page costs less than the small pages' faults.
const LARGE: usize = 384 << 10;
const SMALLEST_PAGE: usize = 4 << 10;

/// Single huge pages that were freed. Each stage of a read takes over the last one's, uncleared.
static SPARE: [AtomicPtr<u8>; 3] = [const { AtomicPtr::new(null_mut()) }; 3];

fn take_spare() -> Option<*mut u8> {
    SPARE.iter().map(|slot| slot.swap(null_mut(), Acquire)).find(|page| !page.is_null())
}

/// Whether there was room for it.
fn keep_spare(page: *mut u8) -> bool {
    SPARE.iter().any(|slot| slot.compare_exchange(null_mut(), page, Release, Relaxed).is_ok())
}

struct HugePages;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

/// The length of the mapping for a buffer, if it gets one.
fn mapped(size: usize, align: usize) -> Option<usize> {
    (size >= LARGE && align <= SMALLEST_PAGE).then(|| size.next_multiple_of(HUGE_PAGE))
}

fn or_null(address: *mut libc::c_void) -> *mut u8 {
    if address == libc::MAP_FAILED { null_mut() } else { address.cast() }
}

// SAFETY: a buffer's layout and address tell who served it, so each returns to where it came from.
// A mapping is page-aligned, at least as long as its layout, and shared with nothing.
unsafe impl GlobalAlloc for HugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(length) = mapped(layout.size(), layout.align()) else {
            // SAFETY: the caller's promises are passed on.
            let start = unsafe { System.alloc(layout) };
            return if start.is_null() { reserve::take(layout) } else { start };
        };
        if let Some(page) = (length == HUGE_PAGE).then(take_spare).flatten() {
            return page;
        }
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing, and the advice changes no content.
        unsafe {
            let start = or_null(libc::mmap(null_mut(), length, access, kind, -1, 0));
            if !start.is_null() {
                libc::madvise(start.cast(), length, libc::MADV_HUGEPAGE);
            }
            start
        }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        match mapped(layout.size(), layout.align()) {
            Some(HUGE_PAGE) if keep_spare(start) => {}
            // SAFETY: with this layout, the buffer is a mapping of this length.
            Some(length) => _ = unsafe { libc::munmap(start.cast(), length) },
            // SAFETY: the buffer is the reserve's, and the caller has done with it.
            None if reserve::holds(start) => unsafe { reserve::give_back() },
            // SAFETY: with this layout and address, the buffer is the system's.
            None => unsafe { System.dealloc(start, layout) },
        }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let mut moved = match (mapped(layout.size(), layout.align()), mapped(size, layout.align()))
        {
            // SAFETY: the buffer is the system's, and a failure leaves it as it is.
            (None, None) if !reserve::holds(start) => unsafe {
                System.realloc(start, layout, size)
            },
            (Some(old), Some(new)) if old == new => start,
            (Some(old), Some(new)) => {
                // SAFETY: the buffer is a mapping of the old length, which a failure leaves as is.
                or_null(unsafe { libc::mremap(start.cast(), old, new, libc::MREMAP_MAYMOVE) })
            }
            _ => null_mut(),
        };
        if moved.is_null() {
            // SAFETY: the caller vouches for the new size, and both buffers hold what is copied.
            unsafe {
                moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(start, layout.size().min(size));
                    self.dealloc(start, layout);
                }
            }
        }
        moved
    }
}
