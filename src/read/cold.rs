//! When to read around the page cache.
//!
//! From a fast disk, filling the cache takes longer than the reading. But a direct read leaves
//! nothing for the next reader, so it is only for a call that is large, first, and seen to be fast.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::plan::{Large, Step, Task};
use super::{CACHE_BLOCK, Sources};
use crate::source::Source;

const FEWEST_BYTES: u64 = if cfg!(test) { 16 << 20 } else { 256 << 20 };
/// In bytes a second. Below this the disk is the limit, and filling the cache costs no time.
const SLOWEST: f64 = 1e9;
/// For the first requests to be answered.
const GRACE: Duration = Duration::from_millis(100);

/// The bytes that a step copies, to within the length of a header, if they are many and close.
///
/// What is only checked is about to be mapped or loaded, and so is better cached.
pub(super) fn stretch(step: &Step, large: &[Large], gap: u64) -> Option<Range<u64>> {
    let bytes = match step {
        Step::Run(_, run) if run.iter().any(|work| !work.tiles.is_empty()) => {
            run[0].record.start..run[run.len() - 1].record.end
        }
        Step::Part { large: at, tile, .. } if tile.is_forward() && !tile.has_gap_over(gap) => {
            let start = large[*at].record.start.saturating_add(tile.offset());
            start..start.saturating_add(tile.extent())
        }
        _ => return None,
    };
    (bytes.end.saturating_sub(bytes.start) >= CACHE_BLOCK / 2).then_some(bytes)
}

/// Whether one call reads directly.
pub(super) struct Disk {
    is_direct: AtomicBool,
    began: Instant,
    /// The bytes of the stretches that are done.
    done: AtomicU64,
}

impl Disk {
    pub fn new(tasks: &[Task], large: &[Large], sources: Sources, threads: usize) -> Self {
        let stretches = tasks.iter().filter_map(|task| {
            let (source, tuning) = sources[task.source];
            Some((source, stretch(task.step.as_ref()?, large, tuning.gap)?))
        });
        let lengths = stretches.clone().map(|(_, bytes)| bytes.end - bytes.start);
        let is_direct = threads > 1
            && lengths.fold(0, u64::saturating_add) >= FEWEST_BYTES
            && stretches.clone().nth(stretches.count() / 4).is_some_and(|(source, bytes)| {
                // Reading this byte caches it, which tells the next reader that it is not the first.
                source.is_cold(bytes.start) && source.read_at(bytes.start, &mut [0]).is_ok()
            });
        Self { is_direct: is_direct.into(), began: Instant::now(), done: AtomicU64::new(0) }
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Relaxed)
    }

    pub fn stop_direct(&self) {
        self.is_direct.store(false, Relaxed);
    }

    /// Count a stretch as done, and go back to the cache if the disk has been slow.
    pub fn note(&self, bytes: &Range<u64>) {
        let length = bytes.end - bytes.start;
        let done = self.done.fetch_add(length, Relaxed).saturating_add(length);
        if self.began.elapsed().saturating_sub(GRACE).as_secs_f64() * SLOWEST > done as f64 {
            self.stop_direct();
        }
    }
}

/// Asking about a byte may cache it. So it is never the same one, lest that mislead the next call.
pub(super) fn seems_cold(source: &dyn Source, bytes: &Range<u64>) -> bool {
    source.is_cold(bytes.start + RandomState::new().hash_one(()) % (bytes.end - bytes.start))
}
