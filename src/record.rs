//! One record's content: finding it behind its header, inflating it and checking it.

use std::sync::Arc;

use flate2::{Decompress, FlushDecompress, Status};
use smallvec::SmallVec;

use crate::error::{corrupt, quote, unsupported};
use crate::memory::Growing;
use crate::source::{Source, grow, little_endian};
use crate::{Error, Result};

pub(crate) const STORED: u16 = 0;
pub(crate) const DEFLATED: u16 = 8;
pub(crate) const ENCRYPTED: u16 = 0xFFFF;
pub(crate) const LOCAL_SIGNATURE: &[u8] = b"PK\x03\x04";
pub(crate) const LOCAL_SIZE: usize = 30;
const BEST_DEFLATE_RATIO: u64 = 1032;
const INFLATE_BLOCK: u64 = 256 << 10;

/// What stands between a record's start and its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Bare,
    /// A ZIP local header, which must repeat the record's name.
    Zip,
    /// Eight bytes, which must hold this number of elements.
    Count(u64),
    /// Nothing: the content came from a pickle, and the offsets are into the arena's heap.
    Inline,
}

pub(crate) type Name = SmallVec<[u8; 32]>;

/// A run of bytes in a source. Its header is read, and checked, only along with its content.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub name: Name,
    pub start: u64,
    /// No part of the record may lie beyond this offset.
    pub end: u64,
    /// The content's length, and the length that it takes in the source.
    pub size: u64,
    pub packed: u64,
    pub header: Header,
    pub method: u16,
    /// 0 means that there is none.
    pub crc: u32,
}

impl Record {
    pub fn bare(name: &[u8], start: u64, size: u64) -> Self {
        let (name, end) = (Name::from_slice(name), start.saturating_add(size));
        Self { name, start, end, size, packed: size, header: Header::Bare, method: STORED, crc: 0 }
    }

    /// Its name for a message.
    pub fn entry(&self) -> String {
        match self.header {
            Header::Inline => "data inside the pickle".into(),
            _ => format!("entry {}", quote(&self.name)),
        }
    }

    /// The bytes that reading it inflates.
    pub fn inflated(&self) -> u64 {
        if self.method == DEFLATED { self.size } else { 0 }
    }

    /// Refuse a record whose directory entry alone shows that it cannot be read.
    #[inline]
    pub fn check_readable(&self) -> Result<()> {
        let Self { size, packed, method, .. } = *self;
        let unpack = "unpack the archive first";
        match method {
            STORED if size == packed => Ok(()),
            DEFLATED if size <= packed.saturating_mul(BEST_DEFLATE_RATIO) => Ok(()),
            STORED | DEFLATED => {
                Err(corrupt!("{} declares {size} bytes but takes {packed}", self.entry()))
            }
            ENCRYPTED => Err(unsupported!("{} is encrypted; {unpack}", self.entry())),
            _ => Err(unsupported!("{} uses compression method {method}; {unpack}", self.entry())),
        }
    }

    /// Check the header, and give the offset of what follows it.
    pub fn content_start(&self, source: &(impl Source + ?Sized)) -> Result<u64> {
        self.check_readable()?;
        let length = match self.header {
            Header::Bare | Header::Inline => 0,
            Header::Zip => self.local_header_length(source)?,
            Header::Count(expected) => {
                let mut bytes = [0; 8];
                source.read_at(self.start, &mut bytes)?;
                let count = little_endian(&bytes);
                if count != expected {
                    let entry = self.entry();
                    return Err(corrupt!(
                        "{entry} holds {count} elements, but the pickle says {expected}"
                    ));
                }
                8
            }
        };
        let start = self.start.saturating_add(length);
        if start.saturating_add(self.packed) > self.end {
            return Err(corrupt!("{} overlaps what follows it", self.entry()));
        }
        Ok(start)
    }

    fn local_header_length(&self, source: &(impl Source + ?Sized)) -> Result<u64> {
        let mut header = SmallVec::<[u8; 128]>::from_elem(0, LOCAL_SIZE + self.name.len());
        source.read_at(self.start, &mut header)?;
        let field = |at: usize| little_endian(&header[at..at + 2]);
        if !header.starts_with(LOCAL_SIGNATURE) || field(8) != u64::from(self.method) {
            return Err(corrupt!("the local header of {} is damaged", self.entry()));
        }
        let name = &header[LOCAL_SIZE..];
        if field(26) != name.len() as u64 || name != &self.name[..] {
            let (entry, local) = (self.entry(), quote(&name[..name.len().min(field(26) as usize)]));
            return Err(corrupt!(
                "the local and central names of {entry} differ ({local}), so the ZIP is ambiguous"
            ));
        }
        Ok(header.len() as u64 + field(28))
    }

    pub fn check_crc(&self, found: u32) -> Result<()> {
        if self.crc == 0 || self.crc == found {
            return Ok(());
        }
        Err(corrupt!(
            "{} fails its CRC check (stored {:08x}, computed {found:08x}); \
             download or copy the file again",
            self.entry(),
            self.crc
        ))
    }

    /// All of the content, checked.
    pub fn content(&self, source: &dyn Source) -> Result<Vec<u8>> {
        let start = self.content_start(source)?;
        let content = if self.method == DEFLATED {
            let mut inflater = Inflater::new(source, self, start, INFLATE_BLOCK);
            let content = inflater.read_all(|| Ok(()))?;
            inflater.finish(|| Ok(()))?;
            content
        } else {
            source.read_vec(start, self.size)?
        };
        self.check_crc(crc32fast::hash(&content))?;
        Ok(content)
    }
}

/// An archive's records, then those found while parsing, under one numbering.
#[derive(Default)]
pub(crate) struct Records {
    listed: Arc<Vec<Record>>,
    found: Vec<Record>,
}

impl Records {
    pub fn new(listed: Arc<Vec<Record>>) -> Self {
        Self { listed, found: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.listed.len() + self.found.len()
    }

    pub fn push(&mut self, record: Record) -> Result<u32> {
        self.found.try_push(record)?;
        Ok(self.len() as u32 - 1)
    }
}

impl std::ops::Index<u32> for Records {
    type Output = Record;

    fn index(&self, index: u32) -> &Record {
        let index = index as usize;
        self.listed.get(index).unwrap_or_else(|| &self.found[index - self.listed.len()])
    }
}

/// A deflated record's content, from start to end. Long methods call `pulse` between blocks.
pub(crate) struct Inflater<'a> {
    source: &'a dyn Source,
    record: &'a Record,
    start: u64,
    block: u64,
    state: Decompress,
    ended: bool,
    input: Vec<u8>,
    consumed: usize,
    crc: crc32fast::Hasher,
}

impl<'a> Inflater<'a> {
    pub fn new(source: &'a dyn Source, record: &'a Record, start: u64, block: u64) -> Self {
        let (state, crc, input) = (Decompress::new(false), crc32fast::Hasher::new(), Vec::new());
        Self { source, record, start, block, state, ended: false, input, consumed: 0, crc }
    }

    fn fault(&self, how: impl std::fmt::Display) -> Error {
        corrupt!("the deflate stream of {} {how}", self.record.entry())
    }

    fn wrong_length(&self) -> Error {
        self.fault(format_args!("does not hold the {} bytes declared", self.record.size))
    }

    /// Inflate until the buffer is full or the stream ends, and give the count.
    fn inflate(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() && !self.ended {
            let (read, written) = (self.state.total_in(), self.state.total_out());
            if self.consumed == self.input.len() {
                self.input.clear();
                self.consumed = 0;
                let length = self.block.min(self.record.packed - read);
                self.source.read_at(self.start + read, grow(&mut self.input, length)?)?;
            }
            let input = &self.input[self.consumed..];
            let status = self.state.decompress(input, &mut buffer[filled..], FlushDecompress::None);
            let status =
                status.map_err(|error| self.fault(format_args!("is damaged ({error})")))?;
            self.ended = status == Status::StreamEnd;
            self.consumed += (self.state.total_in() - read) as usize;
            filled += (self.state.total_out() - written) as usize;
            if !self.ended && (self.state.total_in(), self.state.total_out()) == (read, written) {
                return Err(self.fault("is truncated"));
            }
        }
        self.crc.update(&buffer[..filled]);
        Ok(filled)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        if self.inflate(buffer)? == buffer.len() { Ok(()) } else { Err(self.wrong_length()) }
    }

    /// The buffer grows with what really inflates, since the declared size may be a lie.
    pub fn read_all(&mut self, mut pulse: impl FnMut() -> Result<()>) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        while let left @ 1.. = self.record.size - content.len() as u64 {
            self.read(grow(&mut content, left.min(INFLATE_BLOCK))?)?;
            pulse()?;
        }
        Ok(content)
    }

    pub fn skip_to(&mut self, offset: u64, mut pulse: impl FnMut() -> Result<()>) -> Result<()> {
        let mut discarded = Vec::new();
        while let left @ 1.. = offset.saturating_sub(self.state.total_out()) {
            discarded.resize(left.min(INFLATE_BLOCK) as usize, 0);
            self.read(&mut discarded)?;
            pulse()?;
        }
        Ok(())
    }

    /// Check that the stream has exactly its declared length, and give its CRC.
    pub fn finish(mut self, pulse: impl FnMut() -> Result<()>) -> Result<u32> {
        self.skip_to(self.record.size, pulse)?;
        if self.inflate(&mut [0])? == 0 {
            Ok(self.crc.finalize())
        } else {
            Err(self.wrong_length())
        }
    }
}
