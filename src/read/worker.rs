//! One thread's share of a plan.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use crc32fast::Hasher;
use memmap2::MmapMut;

use super::cutting::Bounds;
use super::direct::{self, Window};
use super::plan::{Step, Task};
use super::{CACHE_BLOCK, Observer, REPORT_INTERVAL, Shared, Tile, Tuning, Work, cold, overlap};
use crate::record::{DEFLATED, Inflater};
use crate::source::{Source, Span, grow};
use crate::{Error, Result};

/// A transposed block needs enough rows to fill whole cache lines of the output.
const TRANSPOSED_BLOCK: u64 = 1 << 20;
/// Bounds the work between two pulses, for a view that repeats its elements.
const MOST_ELEMENTS: u64 = 1 << 22;
const CACHE_LINE: usize = 64;

/// Copies bytes to as many others, and adds them to a CRC.
pub(super) type Copier = fn(&[u8], &mut [u8], &mut Hasher);

pub(super) struct PartCrc {
    pub large: usize,
    pub offset: u64,
    pub crc: Hasher,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub failures: Vec<(usize, Error)>,
    pub crcs: Vec<PartCrc>,
    pub overflowed: Vec<usize>,
}

impl Outcome {
    pub fn merge(&mut self, other: Self) {
        self.failures.extend(other.failures);
        self.crcs.extend(other.crcs);
        self.overflowed.extend(other.overflowed);
    }
}

/// A buffer that is reused, so that its pages are touched only once. It starts on a cache line.
#[derive(Default)]
struct Scratch(Vec<u8>);

impl Scratch {
    fn get(&mut self, length: u64) -> Result<&mut [u8]> {
        let missing = length.saturating_add(CACHE_LINE as u64).saturating_sub(self.0.len() as u64);
        grow(&mut self.0, missing)?;
        let skipped = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Ok(&mut self.0[skipped..][..length as usize])
    }
}

pub(super) struct Worker<'s, 'o> {
    shared: &'s Shared<'s>,
    observer: Option<(Observer<'o>, Instant)>,
    /// That of the source in hand.
    tuning: Tuning,
    raw: Scratch,
    /// What is on its way to an output, other than by `raw`.
    staged: Scratch,
    window: Option<MmapMut>,
    outcome: Outcome,
}

impl<'s, 'o> Worker<'s, 'o> {
    pub fn new(shared: &'s Shared<'s>, observer: Option<Observer<'o>>) -> Self {
        let (tuning, raw, staged, window, outcome) = Default::default();
        let observer = observer.map(|observer| (observer, Instant::now()));
        Self { shared, observer, tuning, raw, staged, window, outcome }
    }

    pub fn drain<'t, 'w: 't, 'a: 'w>(
        mut self,
        mut tasks: impl Iterator<Item = &'t mut Task<'w, 'a>>,
    ) -> Outcome {
        let (sources, mut in_hand, mut lease) = (self.shared.sources, None, None);
        let outcome = tasks.try_for_each(|task| {
            let (source, tuning) = sources[task.source];
            if in_hand.replace(task.source) != Some(task.source) {
                drop(lease.take());
                (lease, self.tuning) = (source.lease()?, tuning);
            }
            let source = lease.as_deref().unwrap_or(source);
            task.step.take().map_or(Ok(()), |step| self.approach(source, step))
        });
        outcome.unwrap_or_else(|error| self.shared.stop(error));
        self.outcome
    }

    /// Count bytes as done, and fail if the work is to stop.
    fn pulse(&mut self, done: u64) -> Result<()> {
        self.shared.done.fetch_add(done, Relaxed);
        if let Some((observer, last)) = &mut self.observer
            && last.elapsed() >= REPORT_INTERVAL
        {
            observer(self.shared.fraction())?;
            *last = Instant::now();
        }
        if self.shared.stopped.load(Acquire) {
            return Err(std::io::Error::from(std::io::ErrorKind::Interrupted).into());
        }
        Ok(())
    }

    /// Note a record's own failure, and pass on any other.
    fn note(&mut self, position: usize, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if error.is_local() => self.outcome.failures.push((position, error)),
            other => other?,
        }
        Ok(())
    }

    /// Perform a step, around the page cache if that is the way to its bytes.
    fn approach(&mut self, source: &dyn Source, step: Step) -> Result<()> {
        let Shared { disk, large, .. } = self.shared;
        let stretch = disk.is_direct().then(|| cold::stretch(&step, large, self.tuning.gap));
        let Some(bytes) = stretch.flatten() else { return self.perform(source, step) };
        let mut buffer = self.window.take().or_else(direct::buffer);
        let result = match (buffer.as_deref_mut(), source.uncached()) {
            (Some(buffer), Some(uncached)) if cold::seems_cold(source, &bytes) => {
                self.perform(&Window::new(source, uncached, bytes.clone(), buffer), step)
            }
            (Some(_), Some(_)) => self.perform(source, step),
            _ => {
                disk.stop_direct();
                self.perform(source, step)
            }
        };
        self.window = buffer;
        disk.note(&bytes);
        result
    }

    fn perform(&mut self, source: &dyn Source, step: Step) -> Result<()> {
        let (position, result) = match step {
            Step::Series(steps) => {
                return steps.into_iter().try_for_each(|step| self.perform(source, step));
            }
            Step::Run(position, run) => return self.run(source, position, run),
            Step::Inflate(position, work) => (position, self.inflate(source, work)),
            Step::Part { large, tile, checked } => {
                (self.shared.large[large].position, self.part(source, large, tile, checked))
            }
            Step::Check { large, offset, length } => {
                (self.shared.large[large].position, self.check(source, large, offset, length))
            }
        };
        self.note(position, result)?;
        self.pulse(0)
    }

    /// Lend the scratch buffer to work that needs the rest of the worker too.
    fn with_raw(&mut self, work: impl FnOnce(&mut Self, &mut Scratch) -> Result<()>) -> Result<()> {
        let mut raw = std::mem::take(&mut self.raw);
        let result = work(self, &mut raw);
        self.raw = raw;
        result
    }

    fn run(&mut self, source: &dyn Source, first: usize, run: &mut [Work]) -> Result<()> {
        let (start, end) = (run[0].record.start, run[run.len() - 1].record.end);
        self.with_raw(|worker, raw| {
            let bytes = raw.get(end - start)?;
            match source.read_at(start, bytes) {
                Err(Error::Corrupt(why)) => {
                    let failures = (first..first + run.len())
                        .map(|position| (position, Error::Corrupt(why.clone())));
                    worker.outcome.failures.extend(failures);
                    return Ok(());
                }
                other => other?,
            }
            let (span, mut done) = (Span { start, bytes }, 0);
            for (position, work) in (first..).zip(run) {
                let result = if work.record.method == DEFLATED {
                    worker.inflate(&span, work)
                } else {
                    done += work.weight();
                    worker.small(span, work)
                };
                worker.note(position, result)?;
            }
            worker.pulse(done)
        })
    }

    fn small(&mut self, span: Span, work: &mut Work) -> Result<()> {
        let content = span.slice(work.record.content_start(&span)?, work.record.size)?;
        if work.check.is_some() {
            work.record.check_crc(crc32fast::hash(content))?;
        }
        work.tiles.drain(..).try_for_each(|tile| self.fill(Span::whole(content), tile))
    }

    fn inflate(&mut self, source: &dyn Source, work: &mut Work) -> Result<()> {
        let (record, weight) = (work.record, work.weight());
        let mut inflater =
            Inflater::new(source, record, record.content_start(source)?, self.tuning.block);
        if work.tiles.len() > 1 || !work.tiles.iter().all(Tile::is_forward) {
            let content = inflater.read_all(|| self.pulse(0))?;
            work.tiles.drain(..).try_for_each(|tile| self.fill(Span::whole(&content), tile))?;
            self.pulse(weight)?;
        } else if let Some(tile) = work.tiles.pop() {
            self.stream(tile, CACHE_BLOCK, |worker, offset, buffer| {
                inflater.skip_to(offset, || worker.pulse(0))?;
                inflater.read(buffer)
            })?;
        } else {
            self.pulse(weight)?;
        }
        let crc = inflater.finish(|| self.pulse(0))?;
        if work.check.is_some() { record.check_crc(crc) } else { Ok(()) }
    }

    fn content_start(&self, source: &dyn Source, large: usize) -> Result<u64> {
        let large = &self.shared.large[large];
        let mut known = large.start.lock().unwrap_or_else(PoisonError::into_inner);
        let start = known.map_or_else(|| large.record.content_start(source), Ok)?;
        Ok(*known.insert(start))
    }

    /// A quicker way into a tile's output than reading straight into it, if there is one.
    fn copier(&self, tile: &mut Tile) -> Option<Copier> {
        let stays_in_cache = tile.conversion().is_copy() && self.tuning.block <= CACHE_BLOCK;
        overlap::copier(tile.as_run().filter(|_| stays_in_cache)?, self.shared.total)
    }

    fn part(
        &mut self,
        source: &dyn Source,
        large: usize,
        mut tile: Tile,
        checked: bool,
    ) -> Result<()> {
        let start = self.content_start(source, large)?;
        let (offset, copier, mut crc) = (tile.offset(), self.copier(&mut tile), Hasher::new());
        self.stream(tile, self.tuning.block, |worker, offset, buffer| {
            let lent = source.lend(start + offset, buffer, &mut |from, to| {
                if let Some(copy) = copier {
                    return copy(from, to, &mut crc);
                }
                // The sum comes first, since it is slow enough to hide the wait for memory.
                crc.update(if checked { from } else { &[] });
                to.copy_from_slice(from);
            });
            let (at, buffer) = (start + offset + lent as u64, &mut buffer[lent..]);
            if let Some(copy) = copier {
                let bytes = worker.staged.get(buffer.len() as u64)?;
                source.read_at(at, bytes)?;
                copy(bytes, buffer, &mut crc);
            } else {
                source.read_at(at, buffer)?;
                crc.update(if checked { buffer } else { &[] });
            }
            Ok(())
        })?;
        self.outcome.crcs.extend(checked.then_some(PartCrc { large, offset, crc }));
        Ok(())
    }

    fn check(&mut self, source: &dyn Source, large: usize, offset: u64, length: u64) -> Result<()> {
        let (start, block) = (self.content_start(source, large)? + offset, self.tuning.block);
        let mut crc = Hasher::new();
        for at in (0..length).step_by(block as usize) {
            let buffer = self.raw.get(block.min(length - at))?;
            source.read_at(start + at, buffer)?;
            crc.update(buffer);
            self.pulse(block.min(length - at))?;
        }
        self.outcome.crcs.push(PartCrc { large, offset, crc });
        Ok(())
    }

    /// Fill a tile a block at a time: straight into the output where nothing need change.
    fn stream(
        &mut self,
        tile: Tile,
        block: u64,
        mut read: impl FnMut(&mut Self, u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let extent = if tile.is_transposed() { block.max(TRANSPOSED_BLOCK) } else { block };
        let bounds = Bounds { extent, gap: self.tuning.gap, elements: extent.max(MOST_ELEMENTS) };
        self.with_raw(|worker, raw| {
            tile.cut(bounds, &mut |mut piece| {
                let (start, size, is_copy) =
                    (piece.offset(), piece.output_size(), piece.conversion().is_copy());
                match piece.as_run() {
                    Some(out) if is_copy => read(worker, start, out)?,
                    _ => {
                        let bytes = raw.get(piece.extent())?;
                        read(worker, start, bytes)?;
                        worker.fill(Span { start, bytes }, piece)?;
                    }
                }
                worker.pulse(size)
            })
        })
    }

    /// Fill a tile from content that is in memory.
    fn fill(&mut self, content: Span, tile: Tile) -> Result<()> {
        let (conversion, is_long) = (tile.conversion(), tile.output_size() > MOST_ELEMENTS);
        let bounds = Bounds { extent: TRANSPOSED_BLOCK, gap: u64::MAX, elements: MOST_ELEMENTS };
        tile.cut(bounds, &mut |mut piece| {
            let bytes = content.slice(piece.offset(), piece.extent())?;
            let (output, mut overflowed) = (piece.output(), false);
            if let Some(out) = piece.as_run() {
                conversion.apply(bytes, out);
                conversion.find_overflows(bytes, out, |_| overflowed = true);
            } else if conversion.is_copy() {
                piece.scatter(bytes);
            } else {
                let count = bytes.len() / conversion.from.width();
                let values = self.staged.get((count * conversion.to.width()) as u64)?;
                conversion.apply(bytes, values);
                // The gaps between the piece's elements were converted too, and do not count.
                let mut marks = Vec::new();
                conversion.find_overflows(bytes, values, |position| {
                    marks.resize(count, false);
                    marks[position] = true;
                });
                overflowed = !marks.is_empty() && piece.holds_marked(&marks);
                piece.scatter(values);
            }
            if overflowed && self.outcome.overflowed.last() != Some(&output) {
                self.outcome.overflowed.push(output);
            }
            if is_long { self.pulse(0) } else { Ok(()) }
        })
    }
}
