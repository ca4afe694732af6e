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
    let (mut records, mut next, mut at) = (Vec::new(), Overrides::default(), range.start);
    let need = |at: u64, length: u64| match at.saturating_add(length) {
        end if end > range.end => Err(Error::cut_short(end)),
        _ => Ok(()),
    };
    loop {
        // A TAR ends with a block of zeros, so one that stops short of it has lost members.
        need(at, BLOCK)?;
        meter.hold(BLOCK * cost::DIRECTORY_BYTE)?;
        let header = source.read_vec(at, BLOCK)?;
        if header.iter().all(|&byte| byte == 0) {
            return Ok(records);
        }
        if !is_header(&header) {
            return Err(damaged());
        }
        let kind = header[156];
        let length = match next.size {
            Some(size) if !b"xgLK".contains(&kind) => size,
            _ => number(&header[124..136])?,
        };
        at += BLOCK;
        // GNU's own sparse format goes on with its map in blocks of their own.
        let mut more = kind == b'S' && header[482] != 0;
        while more {
            need(at, BLOCK)?;
            meter.hold(BLOCK * cost::DIRECTORY_BYTE)?;
            more = source.read_vec(at, BLOCK)?[504] != 0;
            at += BLOCK;
        }
        need(at, length)?;
        if b"xLK".contains(&kind) {
            if length > LONGEST_EXTENSION {
                return Err(damaged());
            }
            meter.ensure(length * cost::DIRECTORY_BYTE)?;
        }
        match kind {
            b'x' => read_pax(&source.read_vec(at, length)?, &mut next)?,
            b'L' => next.name = text(&source.read_vec(at, length)?).to_vec(),
            b'g' | b'K' => {}
            _ if next.sparse || b"12S".contains(&kind) => {
                return Err(unsupported!("the TAR has links or sparse members"));
            }
            _ => {
                let given = std::mem::take(&mut next).name;
                if b"0\x007".contains(&kind) {
                    let name = if given.is_empty() { name(&header) } else { given };
                    records.try_push(Record::bare(&name, at, length))?;
                }
            }
        }
        at += length.next_multiple_of(BLOCK);
    }
}

/// By its checksum, since the oldest TARs have no signature.
pub(crate) fn is_header(block: &[u8]) -> bool {
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
    block.len() as u64 == BLOCK
        && number(&block[148..156]).ok()
            == Some(sum(&block[..148]) + sum(&[b' '; 8]) + sum(&block[156..]))
}

fn damaged() -> Error {
    corrupt!("a header of the TAR is damaged")
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn name(header: &[u8]) -> Vec<u8> {
    match text(&header[345..500]) {
        prefix @ [_, ..] if &header[257..263] == b"ustar\0" => {
            [prefix, b"/", text(&header[..100])].concat()
        }
        _ => text(&header[..100]).to_vec(),
    }
}

fn digits(digits: &[u8], radix: u32) -> Result<u64> {
    digits.iter().try_fold(0, |value, &digit| {
        let digit = char::from(digit).to_digit(radix).ok_or_else(damaged)?;
        Ok(value * u64::from(radix) + u64::from(digit))
    })
}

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

/// Each line is `LENGTH KEY=VALUE`, where the length counts the whole line.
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
