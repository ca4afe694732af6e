//! Buffered reading through a range of a source.

use std::ops::Range;

use crate::Result;
use crate::error::corrupt;
use crate::limits::{Meter, cost};
use crate::memory::{SMALL, probe};
use crate::source::{Source, Span, grow, little_endian};

/// A pickle of unknown length may be tiny and followed by data, so reads start small.
const FIRST_READ: u64 = 512;
const LONGEST_READ: u64 = 256 << 10;

pub(crate) struct Cursor<'a> {
    source: &'a dyn Source,
    end: u64,
    buffer: Vec<u8>,
    /// The buffer's offset in the source, and the position in the buffer.
    base: u64,
    at: usize,
    step: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a dyn Source, range: Range<u64>) -> Self {
        Self {
            source,
            end: range.end,
            buffer: Vec::new(),
            base: range.start,
            at: 0,
            step: FIRST_READ,
        }
    }

    /// A cursor over bytes that have been read already.
    pub fn over(buffer: Vec<u8>) -> Self {
        Self { end: buffer.len() as u64, buffer, ..Self::new(&Span { start: 0, bytes: &[] }, 0..0) }
    }

    pub fn position(&self) -> u64 {
        self.base + self.at as u64
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub fn need(&self, length: u64) -> Result<()> {
        let (position, left) = (self.position(), self.end - self.position());
        if length <= left {
            return Ok(());
        }
        Err(corrupt!(
            "the pickle data is truncated: at byte {position} it needs {length} bytes, \
             and {left} are left"
        ))
    }

    pub fn skip(&mut self, length: u64) -> Result<()> {
        self.need(length)?;
        (self.base, self.at, self.step) = (self.position() + length, 0, FIRST_READ);
        self.buffer.clear();
        Ok(())
    }

    #[cold]
    fn refill(&mut self, length: u64) -> Result<()> {
        self.need(length)?;
        self.buffer.drain(..self.at);
        (self.base, self.at) = (self.position(), 0);
        let kept = self.buffer.len() as u64;
        let wanted = length.max(self.step).min(self.end - self.base);
        self.step = (self.step * 8).min(LONGEST_READ);
        self.source.read_at(self.base + kept, grow(&mut self.buffer, wanted - kept)?)
    }

    /// An unsigned little-endian integer.
    #[inline(always)]
    pub fn number(&mut self, width: usize) -> Result<u64> {
        if self.buffer.len() < self.at + width {
            self.refill(width as u64)?;
        }
        self.at += width;
        Ok(little_endian(&self.buffer[self.at - width..][..width]))
    }

    /// Add the next bytes to a buffer, and give their range there.
    #[inline]
    pub fn append_to(&mut self, length: u64, target: &mut Vec<u8>) -> Result<Range<usize>> {
        self.need(length)?;
        let buffered = &self.buffer[self.at..];
        let (start, ready) = (target.len(), length.min(buffered.len() as u64));
        target.try_reserve(ready as usize)?;
        target.extend_from_slice(&buffered[..ready as usize]);
        self.at += ready as usize;
        if ready < length {
            self.source.read_at(self.position(), grow(target, length - ready)?)?;
            (self.base, self.at) = (self.position() + (length - ready), 0);
            self.buffer.clear();
        }
        Ok(start..target.len())
    }

    /// The bytes before the next newline, with room to decode them.
    pub fn line(&mut self, meter: &mut Meter) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        loop {
            let buffered = &self.buffer[self.at..];
            let newline = buffered.iter().position(|&byte| byte == b'\n');
            let length = newline.unwrap_or(buffered.len()) as u64;
            meter.hold(length * cost::DECODED_BYTE)?;
            self.append_to(length, &mut line)?;
            if newline.is_some() {
                self.at += 1;
                if line.len() > SMALL / 4 {
                    probe(2 * cost::DECODED_BYTE * line.len() as u64)?;
                }
                return Ok(line);
            }
            self.refill(1)?;
        }
    }
}
