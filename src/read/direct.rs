//! Reading around the page cache, which takes only aligned requests.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use memmap2::MmapMut;

use crate::Result;
use crate::source::{Copying, Source};

/// A multiple of any usual device's sector.
const ALIGNMENT: u64 = 4 << 10;
/// One huge page, which a disk can fill in one request.
const BLOCK: usize = 2 << 20;

/// Memory for a `Window`.
pub(super) fn buffer() -> Option<MmapMut> {
    let buffer = MmapMut::map_anon(BLOCK).ok()?;
    #[cfg(target_os = "linux")]
    {
        // Before Linux 5.9, a fork during a read could give the bytes to the child alone.
        buffer.advise(memmap2::Advice::DontFork).ok()?;
        _ = buffer.advise(memmap2::Advice::HugePage);
    }
    Some(buffer)
}

/// A source, of which a stretch that is about to be read in order comes from an `uncached` one.
///
/// Whatever that refuses, such as the file's ragged end, is read in the usual way.
pub(super) struct Window<'a> {
    source: &'a dyn Source,
    stretch: Range<u64>,
    state: Mutex<State<'a>>,
}

struct State<'a> {
    uncached: Option<Box<dyn Source + Send>>,
    buffer: &'a mut [u8],
    held: Range<u64>,
}

impl<'a> Window<'a> {
    pub fn new(
        source: &'a dyn Source,
        uncached: Box<dyn Source + Send>,
        stretch: Range<u64>,
        buffer: &'a mut [u8],
    ) -> Self {
        let state = State { uncached: Some(uncached), buffer, held: 0..0 };
        Self { source, stretch, state: Mutex::new(state) }
    }
}

impl State<'_> {
    /// Hold the first of these bytes, and as many of the rest as fit.
    fn refill(&mut self, bytes: Range<u64>) -> Option<()> {
        let (uncached, start) = (self.uncached.take()?, bytes.start - bytes.start % ALIGNMENT);
        let end = bytes.end.checked_next_multiple_of(ALIGNMENT)?;
        let length = (end - start).min(self.buffer.len() as u64);
        self.held = 0..0;
        uncached.read_at(start, &mut self.buffer[..length as usize]).ok()?;
        (self.uncached, self.held) = (Some(uncached), start..start + length);
        Some(())
    }
}

impl Source for Window<'_> {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let done = self.lend(offset, out, &mut |from, to| to.copy_from_slice(from));
        if done == out.len() {
            return Ok(());
        }
        self.source.read_at(offset + done as u64, &mut out[done..])
    }

    fn lend(&self, offset: u64, out: &mut [u8], copy: Copying) -> usize {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // A stretch may be early by the length of a header.
        let end =
            offset.saturating_add(out.len() as u64).max(self.stretch.end.saturating_add(ALIGNMENT));
        let mut done = 0;
        while done < out.len() {
            let at = offset + done as u64;
            if !state.held.contains(&at)
                && (at < self.stretch.start || state.refill(at..end).is_none())
            {
                break;
            }
            let length = (out.len() - done).min((state.held.end - at) as usize);
            let held = &state.buffer[(at - state.held.start) as usize..];
            copy(&held[..length], &mut out[done..][..length]);
            done += length;
        }
        done
    }
}
