//! The read engine: a plan of byte ranges, run on threads that end with the call.

mod cold;
#[cfg(test)]
mod cold_tests;
mod cutting;
mod direct;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod overlap;
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
mod overlap {
    pub(super) fn copier(_out: &[u8], _total: u64) -> Option<super::worker::Copier> {
        None
    }
}
mod plan;
#[cfg(test)]
mod tests;
mod tile;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use crc32fast::Hasher;
use smallvec::SmallVec;

use crate::memory::probe;
use crate::record::Record;
use crate::source::Source;
use crate::{Error, Result};
use cold::Disk;
use plan::{Large, Plan, Task};
pub(crate) use tile::Tile;
use worker::{Outcome, Worker};

/// A block stays in a core's L2 cache between being read, checked and converted.
const CACHE_BLOCK: u64 = 256 << 10;
/// A thread takes about as long to start as this many bytes take to copy from the page cache.
const BYTES_PER_THREAD: u64 = 512 << 10;
/// More address space than a thread takes for its stack and its buffers.
const ROOM_PER_THREAD: u64 = 8 << 20;
/// Direct reads need a deep queue, and a thread that waits for a disk needs no core.
const DIRECT_THREADS: usize = 16;
const REPORT_INTERVAL: Duration = Duration::from_millis(25);

/// All that is wanted of one record.
pub(crate) struct Work<'a> {
    /// The position of its source among the call's.
    pub source: usize,
    pub record: &'a Record,
    pub tiles: SmallVec<[Tile<'a>; 1]>,
    pub check: Option<Check>,
}

/// A stretch of a record's content to add to its CRC, which is compared if that reaches the end.
/// A deflated record's stretch is all of it.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub start: u64,
    pub end: u64,
    /// The CRC of all before `start`.
    pub crc: u32,
}

impl Check {
    pub fn whole(record: &Record) -> Self {
        Self { start: 0, end: record.size, crc: 0 }
    }
}

/// How a source is best read.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    /// The most to read at once, and the widest gap worth reading through.
    pub block: u64,
    pub gap: u64,
    /// It is read by one thread, from start to end.
    pub serial: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { block: CACHE_BLOCK, gap: 4 << 10, serial: false }
    }
}

pub(crate) type Sources<'s> = &'s [(&'s dyn Source, Tuning)];

/// Told the fraction done, now and then, on the caller's thread. An error stops the work.
type Observer<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

/// What became of the records, by their positions in the work.
#[derive(Default)]
pub(crate) struct Report {
    /// In order. Their outputs hold nothing of use.
    pub failures: Vec<(usize, Error)>,
    /// The CRCs so far, of checks that stop short of the end.
    pub sums: Vec<(usize, u32)>,
    /// In order, the numbers of the outputs in which a finite value became infinite.
    pub overflowed: Vec<usize>,
}

/// What the threads of one call share.
struct Shared<'s> {
    sources: Sources<'s>,
    large: &'s [Large<'s>],
    done: AtomicU64,
    total: u64,
    stopped: AtomicBool,
    disk: Disk,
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

/// Do the work, which is quickest in the order of its sources and of its records within them.
///
/// After an error, no output holds anything of use.
pub(crate) fn execute(
    sources: Sources,
    works: &mut [Work],
    threads: usize,
    observer: Observer,
) -> Result<Report> {
    let Plan { mut tasks, large, total } = plan::plan(works, sources)?;
    // A source that asks for large blocks is slow enough to repay a thread for any task.
    let slow = sources.iter().any(|(_, tuning)| tuning.block > CACHE_BLOCK);
    let worthwhile = if slow { u64::MAX } else { total / BYTES_PER_THREAD };
    let threads = threads.min(tasks.len()).min(worthwhile.try_into().unwrap_or(usize::MAX));
    let (done, stopped, fatal) = Default::default();
    let disk = Disk::new(&tasks, &large, sources, threads);
    let shared = Shared { sources, large: &large, done, total, stopped, disk, fatal };
    let outcome = if threads > 1 && has_room_for(threads) {
        in_parallel(&shared, &mut tasks, threads, observer)
    } else {
        Worker::new(&shared, Some(observer)).drain(tasks.iter_mut())
    };
    shared.fatal.into_inner().map_or_else(|| Ok(report(&large, outcome)), Err)
}

/// The C library ends the process if a new thread finds no memory to set itself up in.
fn has_room_for(threads: usize) -> bool {
    probe(threads as u64 * ROOM_PER_THREAD).is_ok()
}

/// Each thread has a stretch of the plan, and helps with the others when its own is done.
/// Threads that took turns at one stretch would look random to the kernel's read-ahead.
/// More join them for as long as the reads are direct.
fn in_parallel(shared: &Shared, tasks: &mut [Task], threads: usize, observer: Observer) -> Outcome {
    let stretches = tasks.chunks_mut(tasks.len().div_ceil(threads));
    let lanes: Vec<_> = stretches.map(|stretch| Mutex::new(stretch.iter_mut())).collect();
    let tasks_from = |lane: usize| {
        let (earlier, own_and_later) = lanes.split_at(lane % lanes.len());
        let lanes = own_and_later.iter().chain(earlier);
        let is_wanted = move || lane < threads || shared.disk.is_direct();
        lanes.flat_map(move |lane| {
            std::iter::from_fn(move || is_wanted().then(|| lane.lock().ok()?.next())?)
        })
    };
    let is_deep = shared.disk.is_direct() && has_room_for(DIRECT_THREADS);
    std::thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        for lane in 1..if is_deep { threads.max(DIRECT_THREADS) } else { threads } {
            let sender = sender.clone();
            // If no more threads can be had, those that there are do all the work.
            _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                sender.send(Worker::new(shared, None).drain(tasks_from(lane))).is_ok()
            });
        }
        drop(sender);
        let mut outcome = Worker::new(shared, Some(&mut *observer)).drain(tasks_from(0));
        loop {
            match receiver.recv_timeout(REPORT_INTERVAL) {
                Ok(other) => outcome.merge(other),
                Err(mpsc::RecvTimeoutError::Disconnected) => return outcome,
                Err(_) if shared.stopped.load(Relaxed) => {}
                Err(_) => observer(shared.fraction()).unwrap_or_else(|error| shared.stop(error)),
            }
        }
    })
}

/// Join the CRCs of each large record's parts.
fn report(large: &[Large], outcome: Outcome) -> Report {
    let Outcome { mut failures, mut crcs, mut overflowed } = outcome;
    crcs.sort_unstable_by_key(|part| (part.large, part.offset));
    let (mut parts, mut sums) = (crcs.iter().peekable(), Vec::new());
    for (index, whole) in large.iter().enumerate() {
        let mut crc = Hasher::new_with_initial(whole.check.map_or(0, |check| check.crc));
        while let Some(part) = parts.next_if(|part| part.large == index) {
            crc.combine(&part.crc);
        }
        match whole.check {
            Some(check) if check.end < whole.record.size => {
                sums.push((whole.position, crc.finalize()));
            }
            Some(_) => {
                let verdict = whole.record.check_crc(crc.finalize());
                failures.extend(verdict.err().map(|error| (whole.position, error)));
            }
            None => {}
        }
    }
    failures.sort_by_key(|(position, _)| *position);
    failures.dedup_by_key(|(position, _)| *position);
    overflowed.sort_unstable();
    overflowed.dedup();
    Report { failures, sums, overflowed }
}
