//! A ZIP's central directory, with ZIP64, refusing what two readers could read differently.

use std::ops::Range;

use crate::error::{corrupt, quote, unsupported};
use crate::limits::{Meter, cost};
use crate::memory::{Growing, SMALL, collected, probe};
use crate::record::{ENCRYPTED, Header, LOCAL_SIGNATURE, LOCAL_SIZE, Name, Record};
use crate::source::{Source, little_endian};
use crate::{Error, Result};

const END_SIGNATURE: &[u8] = b"PK\x05\x06";
const END_SIZE: usize = 22;
const END64_SIZE: usize = 56;
const LOCATOR_SIZE: usize = 20;
const ENTRY_SIZE: usize = 46;
const LONGEST_TAIL: u64 = (END64_SIZE + LOCATOR_SIZE + END_SIZE + 0xFFFF) as u64;
const OVERFLOWED: u64 = 0xFFFF_FFFF;

/// Where the central directory is, from the ZIP's start, and how many entries it declares.
struct Directory {
    offset: u64,
    size: u64,
    count: u64,
}

/// The records of the ZIP that fills a range, in the directory's order.
pub(super) fn list_records(
    source: &dyn Source,
    range: Range<u64>,
    meter: &mut Meter,
) -> Result<Vec<Record>> {
    let Directory { offset, size, count } = find_directory(source, &range)?;
    meter.hold(size.saturating_mul(cost::DIRECTORY_BYTE))?;
    let directory = source.read_vec(range.start + offset, size)?;
    let mut records = Vec::new();
    records.try_reserve(count.min(size / ENTRY_SIZE as u64) as usize)?;
    let mut rest = &directory[..];
    while !rest.is_empty() {
        meter.hold(0)?; // which only checks that memory has not run out
        records.try_push(take_entry(&mut rest, range.start)?)?;
    }
    // Writers without ZIP64 let the count wrap.
    if records.len() as u16 != count as u16 {
        let listed = records.len();
        return Err(damaged(&format!("it lists {listed} entries, not the {count} declared")));
    }

    set_ends(&mut records, range.start..range.start + offset)?;
    Ok(records)
}

/// Give each record the start of the next as its end. Together they must begin where `range` does.
fn set_ends(records: &mut [Record], range: Range<u64>) -> Result<()> {
    let mut order = collected(0..records.len())?;
    order.sort_unstable_by_key(|&index| (records[index].start, index));
    let mut next_start = range.end;
    for &index in order.iter().rev() {
        let record = &mut records[index];
        let header_size = (LOCAL_SIZE + record.name.len()) as u64;
        if record.start.saturating_add(header_size).saturating_add(record.packed) > next_start {
            let name = quote(&record.name);
            return Err(corrupt!("entry {name} overlaps what follows it, so the ZIP is ambiguous"));
        }
        record.end = next_start;
        next_start = record.start;
    }
    if next_start == range.start { Ok(()) } else { Err(concatenated()) }
}

fn damaged(how: &str) -> Error {
    corrupt!("the ZIP's central directory is damaged: {how}")
}

fn truncated() -> Error {
    corrupt!(
        "the ZIP is truncated or its end is damaged: it has no end record of its own; \
         download or copy it again"
    )
}

fn concatenated() -> Error {
    corrupt!(
        "the file holds concatenated ZIPs, or data that its directory does not list, so it is \
         ambiguous; save each checkpoint to a file of its own"
    )
}

/// What the records at a ZIP's end say.
struct End {
    directory: Directory,
    disk: u64,
    /// Where in the tail the first of those records starts, and so where the directory should end.
    start: usize,
    /// Where a ZIP64 locator says that is, from the ZIP's start.
    located: Option<u64>,
}

/// The little-endian number in `width` bytes at an offset.
fn field(bytes: &[u8], offset: usize, width: usize) -> u64 {
    little_endian(&bytes[offset..offset + width])
}

fn find_directory(source: &dyn Source, range: &Range<u64>) -> Result<Directory> {
    let length = range.end - range.start;
    let tail_start = length.saturating_sub(LONGEST_TAIL);
    let tail = source.read_vec(range.start + tail_start, length - tail_start)?;
    let end = with_zip64(&tail, classic_end(&tail)?)?;
    if end.disk != 0 {
        return Err(unsupported!("the ZIP is one part of a split archive; join the parts first"));
    }

    // An end record whose directory ends elsewhere belongs to a ZIP that starts later in the file.
    let position = tail_start + end.start as u64;
    let declared = end.directory.offset.saturating_add(end.directory.size);
    let shift =
        position.checked_sub(declared).ok_or_else(|| damaged("it runs past its end record"))?;
    if let Some(earlier_end) = shift.checked_sub(END_SIZE as u64)
        && source.read_vec(range.start + earlier_end, 4)? == END_SIGNATURE
    {
        return Err(concatenated());
    }
    if shift != 0 {
        return Err(truncated());
    }
    if end.located.is_some_and(|located| located != position) {
        return Err(damaged("its ZIP64 locator points elsewhere"));
    }
    Ok(end.directory)
}

/// The last end record in the file's tail.
fn classic_end(tail: &[u8]) -> Result<End> {
    let found = tail.windows(4).rposition(|window| window == END_SIGNATURE);
    let start = found.filter(|start| start + END_SIZE <= tail.len()).ok_or_else(truncated)?;
    let record = &tail[start..];
    let comment_size = field(record, 20, 2) as usize;
    let after = record.get(END_SIZE + comment_size..).ok_or_else(truncated)?;
    if after.starts_with(LOCAL_SIGNATURE) {
        return Err(concatenated());
    }
    let directory = Directory {
        count: field(record, 10, 2),
        size: field(record, 12, 4),
        offset: field(record, 16, 4),
    };
    Ok(End { directory, disk: field(record, 4, 2), start, located: None })
}

/// The ZIP64 end record, if a locator stands before the classic one, or else the classic one.
fn with_zip64(tail: &[u8], classic: End) -> Result<End> {
    let Some(start) = classic.start.checked_sub(END64_SIZE + LOCATOR_SIZE) else {
        return Ok(classic);
    };
    let (record, locator) = tail[start..].split_at(END64_SIZE);
    if !locator.starts_with(b"PK\x06\x07") {
        return Ok(classic);
    }
    if !record.starts_with(b"PK\x06\x06") {
        return Err(damaged("its ZIP64 end record is missing"));
    }
    let directory = Directory {
        count: field(record, 32, 8),
        size: field(record, 40, 8),
        offset: field(record, 48, 8),
    };
    if ![directory.size, OVERFLOWED].contains(&classic.directory.size)
        || ![directory.offset, OVERFLOWED].contains(&classic.directory.offset)
    {
        return Err(damaged("its two end records disagree"));
    }
    Ok(End { directory, disk: field(record, 16, 4), start, located: Some(field(locator, 8, 8)) })
}

/// Take the first entry off a directory. Its offset counts from `zip_start`.
#[inline]
fn take_entry(directory: &mut &[u8], zip_start: u64) -> Result<Record> {
    let cut_off = || damaged("an entry is cut off");
    let (fixed, rest) = directory.split_first_chunk::<ENTRY_SIZE>().ok_or_else(cut_off)?;
    if !fixed.starts_with(b"PK\x01\x02") {
        return Err(damaged("an entry lacks its signature"));
    }
    let name_size = field(fixed, 28, 2) as usize;
    let extra_size = field(fixed, 30, 2) as usize;
    let comment_size = field(fixed, 32, 2) as usize;
    let (name, rest) = rest.split_at_checked(name_size).ok_or_else(cut_off)?;
    let (extra, rest) = rest.split_at_checked(extra_size).ok_or_else(cut_off)?;
    *directory = rest.get(comment_size..).ok_or_else(cut_off)?;

    if name.len() > SMALL {
        probe(4 * name.len() as u64)?;
    }
    // The ZIP64 field has just the values that overflowed, in the order in which they are taken.
    let mut wide_values = zip64_field(extra).chunks_exact(8).map(little_endian);
    let mut widened = |value: u64| match value {
        OVERFLOWED => wide_values.next().ok_or_else(|| damaged("an entry lacks its ZIP64 sizes")),
        _ => Ok(value),
    };
    let size = widened(field(fixed, 24, 4))?;
    let packed = widened(field(fixed, 20, 4))?;
    let offset = widened(field(fixed, 42, 4))?;
    let is_encrypted = field(fixed, 8, 2) & 1 == 1;
    Ok(Record {
        name: Name::from_slice(name),
        start: zip_start.saturating_add(offset),
        end: 0,
        size,
        packed,
        header: Header::Zip,
        method: if is_encrypted { ENCRYPTED } else { field(fixed, 10, 2) as u16 },
        crc: field(fixed, 16, 4) as u32,
    })
}

/// The content of the ZIP64 field among an entry's extra fields, or nothing.
fn zip64_field(mut extra: &[u8]) -> &[u8] {
    while let Some((head, rest)) = extra.split_first_chunk::<4>() {
        let (content, rest) = rest.split_at(rest.len().min(field(head, 2, 2) as usize));
        if head[..2] == [1, 0] {
            return content;
        }
        extra = rest;
    }
    &[]
}
