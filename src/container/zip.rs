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
        meter.hold(0)?;
        records.try_push(entry(&mut rest, range.start)?)?;
    }
    // Writers without ZIP64 let the count wrap.
    if records.len() as u16 != count as u16 {
        let listed = records.len();
        return Err(damaged(&format!("it lists {listed} entries, not the {count} declared")));
    }

    let mut order = collected(0..records.len())?;
    order.sort_unstable_by_key(|&index| (records[index].start, index));
    let mut limit = range.start + offset;
    for &index in order.iter().rev() {
        let record = &mut records[index];
        let header = (LOCAL_SIZE + record.name.len()) as u64;
        if record.start.saturating_add(header).saturating_add(record.packed) > limit {
            let name = quote(&record.name);
            return Err(corrupt!("entry {name} overlaps what follows it, so the ZIP is ambiguous"));
        }
        (record.end, limit) = (limit, record.start);
    }
    if limit == range.start { Ok(records) } else { Err(concatenated()) }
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

fn find_directory(source: &dyn Source, range: &Range<u64>) -> Result<Directory> {
    let length = range.end - range.start;
    let base = length.saturating_sub(LONGEST_TAIL);
    let tail = source.read_vec(range.start + base, length - base)?;
    let field = |at: usize, width: usize| little_endian(&tail[at..at + width]);
    let found = tail.windows(4).rposition(|window| window == END_SIGNATURE);
    let mut at = found.filter(|at| at + END_SIZE <= tail.len()).ok_or_else(truncated)?;
    let after = tail.get(at + END_SIZE + field(at + 20, 2) as usize..).ok_or_else(truncated)?;
    if after.starts_with(LOCAL_SIGNATURE) {
        return Err(concatenated());
    }
    let mut disk = field(at + 4, 2);
    let mut directory =
        Directory { count: field(at + 10, 2), size: field(at + 12, 4), offset: field(at + 16, 4) };

    let mut pointer = None;
    if at >= LOCATOR_SIZE + END64_SIZE && tail[at - LOCATOR_SIZE..].starts_with(b"PK\x06\x07") {
        pointer = Some(field(at - LOCATOR_SIZE + 8, 8));
        at -= LOCATOR_SIZE + END64_SIZE;
        if !tail[at..].starts_with(b"PK\x06\x06") {
            return Err(damaged("its ZIP64 end record is missing"));
        }
        let (count, size, offset) = (field(at + 32, 8), field(at + 40, 8), field(at + 48, 8));
        if ![size, OVERFLOWED].contains(&directory.size)
            || ![offset, OVERFLOWED].contains(&directory.offset)
        {
            return Err(damaged("its two end records disagree"));
        }
        (disk, directory) = (field(at + 16, 4), Directory { offset, size, count });
    }
    if disk != 0 {
        return Err(unsupported!("the ZIP is one part of a split archive; join the parts first"));
    }

    // An end record whose directory ends elsewhere belongs to a ZIP that starts later in the file.
    let position = base + at as u64;
    let shift = position.checked_sub(directory.size.saturating_add(directory.offset));
    let shift = shift.ok_or_else(|| damaged("it runs past its end record"))?;
    if let Some(earlier) = shift.checked_sub(END_SIZE as u64)
        && source.read_vec(range.start + earlier, 4)? == END_SIGNATURE
    {
        return Err(concatenated());
    }
    if shift != 0 {
        return Err(truncated());
    }
    if pointer.is_some_and(|pointer| pointer != position) {
        return Err(damaged("its ZIP64 locator points elsewhere"));
    }
    Ok(directory)
}

#[inline]
fn entry(directory: &mut &[u8], start: u64) -> Result<Record> {
    let cut_off = || damaged("an entry is cut off");
    let (fixed, rest) = directory.split_first_chunk::<ENTRY_SIZE>().ok_or_else(cut_off)?;
    let field = |at: usize, width: usize| little_endian(&fixed[at..at + width]);
    if !fixed.starts_with(b"PK\x01\x02") {
        return Err(damaged("an entry lacks its signature"));
    }
    let (name, rest) = rest.split_at_checked(field(28, 2) as usize).ok_or_else(cut_off)?;
    let (extra, rest) = rest.split_at_checked(field(30, 2) as usize).ok_or_else(cut_off)?;
    *directory = rest.get(field(32, 2) as usize..).ok_or_else(cut_off)?;

    if name.len() > SMALL {
        probe(4 * name.len() as u64)?;
    }
    let mut values = [field(24, 4), field(20, 4), field(42, 4)];
    let mut wide = zip64_field(extra).chunks_exact(8).map(little_endian);
    for value in values.iter_mut().filter(|value| **value == OVERFLOWED) {
        *value = wide.next().ok_or_else(|| damaged("an entry lacks its ZIP64 sizes"))?;
    }
    let [size, packed, offset] = values;
    Ok(Record {
        name: Name::from_slice(name),
        start: start.saturating_add(offset),
        end: 0,
        size,
        packed,
        header: Header::Zip,
        method: if field(8, 2) & 1 == 1 { ENCRYPTED } else { field(10, 2) as u16 },
        crc: field(16, 4) as u32,
    })
}

fn zip64_field(mut extra: &[u8]) -> &[u8] {
    while let Some((head, rest)) = extra.split_first_chunk::<4>() {
        let (field, rest) = rest.split_at(rest.len().min(little_endian(&head[2..]) as usize));
        if head[..2] == [1, 0] {
            return field;
        }
        extra = rest;
    }
    &[]
}
