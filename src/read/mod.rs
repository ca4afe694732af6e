//! The read engine: a plan of byte ranges, run on threads that end with the call.

mod cutting;
mod plan;
#[cfg(test)]
mod tests;
mod tile;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use smallvec::SmallVec;

use crate::record::Record;
use crate::source::Source;
use crate::{Error, Result};
use plan::{Plan, Task};
pub(crate) use tile::Tile;
use worker::{Outcome, Worker};

/// A block stays in a core's L2 cache between being read, checked and converted.
const CACHE_BLOCK: u64 = 256 << 10;
/// A thread takes about as long to start as this many bytes take to copy from the page cache.
const BYTES_PER_THREAD: u64 = 512 << 10;
const REPORT_INTERVAL: Duration = Duration::from_millis(25);

/// All that is wanted of one record.
pub(crate) struct Work<'a> {
    pub record: &'a Record,
    pub tiles: SmallVec<[Tile<'a>; 1]>,
    /// Check its CRC, if it has one.
    pub check: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub threads: usize,
    /// The most to read at once, and the widest gap worth reading through.
    pub block: u64,
    pub gap: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { threads: cores.min(16), block: CACHE_BLOCK, gap: 4 << 10 }
    }
}

/// Told the fraction done, now and then, on the caller's thread. An error stops the work.
type Observer<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

/// What the threads of one call share.
struct Shared<'a> {
    source: &'a dyn Source,
    tuning: Tuning,
    /// A stretch of the plan for each thread, which helps with the others when its own is done.
    /// Threads that took turns at one stretch would look random to the kernel's read-ahead.
    lanes: Vec<Mutex<std::vec::IntoIter<Task<'a>>>>,
    large: Vec<plan::Large<'a>>,
    done: AtomicU64,
    total: u64,
    stopped: AtomicBool,
    /// The first error that concerns more than one record.
    fatal: OnceLock<Error>,
}

impl Shared<'_> {
    fn stop(&self, error: Error) {
        // Threads that merely notice the stop come second, so their errors are dropped.
        _ = self.fatal.set(error);
        self.stopped.store(true, std::sync::atomic::Ordering::Release);
    }

    fn fraction(&self) -> f64 {
        self.done.load(Relaxed) as f64 / self.total.max(1) as f64
    }
}

/// Do the work, and give the positions in it of the records that failed, in order.
///
/// The outputs of a record that failed hold nothing of use. After an error, none does.
pub(crate) fn execute<'a>(
    source: &'a dyn Source,
    works: Vec<Work<'a>>,
    tuning: &Tuning,
    observer: Observer,
) -> Result<Vec<(usize, Error)>> {
    let Plan { tasks, large, total } = plan::plan(works, tuning)?;
    // A source that asks for large blocks is slow enough to repay a thread for any task.
    let worthwhile = if tuning.block > CACHE_BLOCK { u64::MAX } else { total / BYTES_PER_THREAD };
    let threads = tuning.threads.min(tasks.len()).min(worthwhile.try_into().unwrap_or(usize::MAX));
    let (lanes, (done, stopped, fatal)) = (divided(tasks, threads.max(1)), Default::default());
    let shared = Shared { source, tuning: *tuning, lanes, large, done, total, stopped, fatal };

    let mut outcome = std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        for lane in 1..threads {
            let (sender, shared) = (sender.clone(), &shared);
            // If no more threads can be had, those that there are do all the work.
            _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                sender.send(Worker::new(shared, None).drain(lane)).is_ok()
            });
        }
        drop(sender);
        let mut outcome = Worker::new(&shared, Some(&mut *observer)).drain(0);
        loop {
            match receiver.recv_timeout(REPORT_INTERVAL) {
                Ok(other) => outcome.merge(other),
                Err(mpsc::RecvTimeoutError::Disconnected) => return outcome,
                Err(_) if shared.stopped.load(Relaxed) => {}
                Err(_) => observer(shared.fraction()).unwrap_or_else(|error| shared.stop(error)),
            }
        }
    });
    if let Some(error) = shared.fatal.into_inner() {
        return Err(error);
    }
    check_crcs(&shared.large, &mut outcome);
    outcome.failures.sort_by_key(|(position, _)| *position);
    outcome.failures.dedup_by_key(|(position, _)| *position);
    Ok(outcome.failures)
}

fn divided(mut tasks: Vec<Task>, count: usize) -> Vec<Mutex<std::vec::IntoIter<Task>>> {
    let total = tasks.len();
    let starts = (0..count).rev().map(|lane| total * lane / count);
    let mut lanes: Vec<_> =
        starts.map(|start| Mutex::new(tasks.split_off(start).into_iter())).collect();
    lanes.reverse();
    lanes
}

/// Join the CRCs of each large record's parts.
fn check_crcs(large: &[plan::Large], outcome: &mut Outcome) {
    outcome.crcs.sort_by_key(|part| (part.large, part.offset));
    for parts in outcome.crcs.chunk_by(|one, other| one.large == other.large) {
        let (whole, mut crc) = (&large[parts[0].large], crc32fast::Hasher::new());
        parts.iter().for_each(|part| crc.combine(&part.crc));
        if whole.check
            && let Err(error) = whole.record.check_crc(crc.finalize())
        {
            outcome.failures.push((whole.position, error));
        }
    }
}
