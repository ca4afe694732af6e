//! The regular files of a TAR, with PAX and GNU long names and sizes.
//!
//! A TAR with links or sparse members is left to the package, which makes sources of them.

use std::ops::Range;

use crate::error::{corrupt, unsupported};
use crate::limits::{Meter, cost};
use crate::memory::Growing;
use crate::record::Record;
use crate::source::Source;
use crate::{Error, Result};

const BLOCK: u64 = 512;
const LONGEST_EXTENSION: u64 = 1 << 20;

// The fields of a header.
const NAME: Range<usize> = 0..100;
const SIZE: Range<usize> = 124..136;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const MAGIC: Range<usize> = 257..263;
const NAME_PREFIX: Range<usize> = 345..500;
// In GNU's own sparse format, these say whether the map of holes goes on in another block.
const HEADER_MAP_CONTINUES: usize = 482;
const BLOCK_MAP_CONTINUES: usize = 504;

// The kinds of header.
const PAX: u8 = b'x';
const PAX_GLOBAL: u8 = b'g';
const LONG_NAME: u8 = b'L';
const LONG_TARGET: u8 = b'K';
const GNU_SPARSE: u8 = b'S';
const FILES: [u8; 3] = [b'0', 0, b'7'];
const LINKS: [u8; 2] = [b'1', b'2'];

/// What extension headers have said about the next member.
#[derive(Default)]
struct Overrides {
    name: Vec<u8>,
    size: Option<u64>,
    sparse: bool,
}

/// The files of the TAR that fills a range.
pub(super) fn list_records(
    source: &dyn Source,
    range: Range<u64>,
    meter: &mut Meter,
) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    let mut next = Overrides::default();
    let mut position = range.start;
    let require = |start: u64, length: u64| match start.saturating_add(length) {
        end if end > range.end => Err(Error::cut_short(end)),
        _ => Ok(()),
    };
    let read_block = |start: u64, meter: &mut Meter| {
        require(start, BLOCK)?;
        meter.hold(BLOCK * cost::DIRECTORY_BYTE)?;
        source.read_vec(start, BLOCK)
    };
    loop {
        // A TAR ends with a block of zeros, so one that stops short of it has lost members.
        let header = read_block(position, meter)?;
        if header.iter().all(|&byte| byte == 0) {
            return Ok(records);
        }
        if !is_header(&header) {
            return Err(damaged());
        }
        let kind = header[KIND];
        let is_extension = matches!(kind, PAX | PAX_GLOBAL | LONG_NAME | LONG_TARGET);
        let length = match next.size {
            Some(size) if !is_extension => size,
            _ => number(&header[SIZE])?,
        };
        position += BLOCK;
        let mut map_continues = kind == GNU_SPARSE && header[HEADER_MAP_CONTINUES] != 0;
        while map_continues {
            map_continues = read_block(position, meter)?[BLOCK_MAP_CONTINUES] != 0;
            position += BLOCK;
        }
        require(position, length)?;
        if is_extension && kind != PAX_GLOBAL {
            if length > LONGEST_EXTENSION {
                return Err(damaged());
            }
            meter.ensure(length * cost::DIRECTORY_BYTE)?;
        }
        match kind {
            PAX => read_pax(&source.read_vec(position, length)?, &mut next)?,
            LONG_NAME => next.name = text(&source.read_vec(position, length)?).to_vec(),
            PAX_GLOBAL | LONG_TARGET => {}
            _ if next.sparse || kind == GNU_SPARSE || LINKS.contains(&kind) => {
                return Err(unsupported!("the TAR has links or sparse members"));
            }
            _ => {
                let long_name = std::mem::take(&mut next).name;
                if FILES.contains(&kind) {
                    let name = if long_name.is_empty() { name(&header) } else { long_name };
                    records.try_push(Record::bare(&name, position, length))?;
                }
            }
        }
        position += length.next_multiple_of(BLOCK);
    }
}

/// Whether a block is a header, by its checksum, since the oldest TARs have no signature.
pub(crate) fn is_header(block: &[u8]) -> bool {
    if block.len() as u64 != BLOCK {
        return false;
    }
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
    // The checksum's own field counts as spaces.
    let expected = sum(block) - sum(&block[CHECKSUM]) + sum(&[b' '; 8]);
    number(&block[CHECKSUM]).is_ok_and(|stored| stored == expected)
}

fn damaged() -> Error {
    corrupt!("a header of the TAR is damaged")
}

/// A field up to its first NUL.
fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn name(header: &[u8]) -> Vec<u8> {
    match text(&header[NAME_PREFIX]) {
        prefix @ [_, ..] if &header[MAGIC] == b"ustar\0" => {
            [prefix, b"/", text(&header[NAME])].concat()
        }
        _ => text(&header[NAME]).to_vec(),
    }
}

fn digits(digits: &[u8], radix: u32) -> Result<u64> {
    digits.iter().try_fold(0, |value, &digit| {
        let digit = char::from(digit).to_digit(radix).ok_or_else(damaged)?;
        Ok(value * u64::from(radix) + u64::from(digit))
    })
}

/// The number in a header's field, which is octal text or, if large, binary.
fn number(field: &[u8]) -> Result<u64> {
    if let [0x80, binary @ ..] = field {
        return Ok(binary
            .iter()
            .fold(0, |value: u64, &byte| value.saturating_mul(256) | u64::from(byte)));
    }
    let mut octal = text(field);
    while let [b' ', rest @ ..] | [rest @ .., b' '] = octal {
        octal = rest;
    }
    digits(octal, 8)
}

fn decimal(text: &[u8]) -> Result<u64> {
    if (1..=18).contains(&text.len()) { digits(text, 10) } else { Err(damaged()) }
}

/// Apply a PAX header. Each line is `LENGTH KEY=VALUE`, where the length counts the whole line.
fn read_pax(mut content: &[u8], next: &mut Overrides) -> Result<()> {
    let mut size = None;
    while !content.is_empty() {
        let space = content.iter().position(|&byte| byte == b' ').ok_or_else(damaged)?;
        let length = usize::try_from(decimal(&content[..space])?).map_err(|_| damaged())?;
        if length <= space + 1 || length > content.len() {
            return Err(damaged());
        }
        let mut parts = content[space + 1..length - 1].splitn(2, |&byte| byte == b'=');
        match (parts.next(), parts.next().unwrap_or_default()) {
            (Some(b"path"), value) => next.name = value.to_vec(),
            (Some(b"size"), value) => size = Some(value),
            (Some(key), _) if key.starts_with(b"GNU.sparse.") => next.sparse = true,
            _ => {}
        }
        content = &content[length..];
    }
    next.size = size.map(decimal).transpose()?.or(next.size);
    Ok(())
}
