//! A little memory for when the system has no more.
//!
//! Rust aborts if an ordinary allocation fails. What grows with a file is asked for in ways that
//! can fail, and the small rest is served from here until the failure has become a `MemoryError`.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::memory::{RESCUES, SMALL};

const SIZE: usize = 1 << 20;
const ALIGNMENT: usize = 128;
const ONE_BUFFER: u64 = 1 << 32;

#[repr(align(128))]
struct Memory(UnsafeCell<[u8; SIZE]>);

// SAFETY: each part has one user at a time, as `STATE` decides.
unsafe impl Sync for Memory {}

static MEMORY: Memory = Memory(UnsafeCell::new([0; SIZE]));
/// The buffers in use, in the upper half. The lower has the bytes handed out since there were none.
static STATE: AtomicU64 = AtomicU64::new(0);

/// Null if it is too large, or the reserve is used up.
#[cold]
pub(super) fn take(layout: Layout) -> *mut u8 {
    if layout.size() > SMALL || layout.align() > ALIGNMENT {
        return null_mut();
    }
    RESCUES.fetch_add(1, Relaxed);
    let size = layout.size().next_multiple_of(ALIGNMENT) as u64;
    let grown =
        |state| (state % ONE_BUFFER + size <= SIZE as u64).then_some(state + ONE_BUFFER + size);
    STATE.fetch_update(AcqRel, Acquire, grown).map_or(null_mut(), |state| {
        MEMORY.0.get().cast::<u8>().wrapping_add((state % ONE_BUFFER) as usize)
    })
}

pub(super) fn holds(start: *mut u8) -> bool {
    start.addr().wrapping_sub(MEMORY.0.get().addr()) < SIZE
}

/// # Safety
///
/// Call it once for each buffer taken, when that is no longer used.
pub(super) unsafe fn give_back() {
    let shrunk = |state| Some(if state < 2 * ONE_BUFFER { 0 } else { state - ONE_BUFFER });
    _ = STATE.fetch_update(AcqRel, Acquire, shrunk);
}
