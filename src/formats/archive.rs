//! The layouts that torch gives an archive's records.

use std::cell::Cell;
use std::rc::Rc;

use super::legacy;
use crate::Result;
use crate::container::{Archive, fold};
use crate::error::{corrupt, expect, quote};
use crate::limits::{Budget, Parsing};
use crate::memory::collected;
use crate::pickle::{Cursor, Item, Value};
use crate::record::{Record, Records};
use crate::source::Source;
use crate::table::Table;
use crate::torch::{Interpreter, Storage};

const PICKLE: &[u8] = b"data.pkl";

/// The folders that hold a `data.pkl`, each empty or ending in a slash.
pub(crate) fn roots(archive: &Archive) -> Result<Vec<&[u8]>> {
    let names = archive.records().iter().filter_map(|record| {
        let (root, file) = record.name.split_at(record.name.len().checked_sub(PICKLE.len())?);
        let is_whole_name = root.last().is_none_or(|last| fold(last) == b'/');
        (is_whole_name && file.eq_ignore_ascii_case(PICKLE)).then_some(root)
    });
    collected(names)
}

/// The torch ZIP or TorchScript archive under `root`.
pub(crate) fn parse_zip(
    archive: &Archive,
    source: &dyn Source,
    root: &[u8],
    parsing: &Parsing,
) -> Result<Table> {
    let mut reader = Reader::new(archive, source, root, parsing)?;
    // torch 1.4 kept its storages under another name.
    let saved = reader.load(archive.require(&[root, PICKLE])?, &[b"data/", b"tensors/"], b"")?;
    let Some(record) = archive.optional(source, &[root, b"constants.pkl"])? else {
        return reader.table("zip", saved, Value::None);
    };
    let constants = reader.load(record, &[b"constants/"], b"")?;
    expect(matches!(reader.words.item(constants), Item::Tuple(_)), "a tuple of constants")?;
    reader.table("torchscript", saved, constants)
}

/// One pickle of the torch.package under `root`.
pub(crate) fn parse_package(
    archive: &Archive,
    source: &dyn Source,
    root: &[u8],
    pickle: &[u8],
    parsing: &Parsing,
) -> Result<Table> {
    let mut reader = Reader::new(archive, source, root, parsing)?;
    let saved = reader.load(archive.require(&[pickle])?, &[b".data/"], b".storage")?;
    reader.table("package", saved, Value::None)
}

/// torch's oldest format.
pub(crate) fn parse_tar(
    archive: &Archive,
    source: &dyn Source,
    parsing: &Parsing,
) -> Result<Table> {
    let member =
        |name: &[u8]| archive.require(&[name]).map(|r| Cursor::new(source, r.start..r.end));
    legacy::read_tar(member(b"storages")?, member(b"tensors")?, member(b"pickle")?, parsing)
}

/// The pickles under one root, with their storages.
struct Reader<'a> {
    archive: &'a Archive,
    source: &'a dyn Source,
    root: &'a [u8],
    parsing: &'a Parsing,
    words: Interpreter<'a>,
    inflated: Budget,
    big_endian: bool,
    pickle_has_crc: bool,
    storage_crcs: Rc<StorageCrcs>,
}

/// What the storages with data have shown. Under `skip_data`, only the pickle has a CRC.
#[derive(Default)]
struct StorageCrcs {
    any_present: Cell<bool>,
    any_absent: Cell<bool>,
}

impl StorageCrcs {
    fn note(&self, storage: &Record) {
        if storage.size > 0 {
            let seen = if storage.crc == 0 { &self.any_absent } else { &self.any_present };
            seen.set(true);
        }
    }

    fn all_absent(&self) -> bool {
        self.any_absent.get() && !self.any_present.get()
    }
}

impl<'a> Reader<'a> {
    fn new(
        archive: &'a Archive,
        source: &'a dyn Source,
        root: &'a [u8],
        parsing: &'a Parsing,
    ) -> Result<Self> {
        let mut reader = Self {
            archive,
            source,
            root,
            parsing,
            words: Interpreter::new(Records::new(archive.records().clone()), parsing),
            inflated: Budget::new("max_bytes", parsing.max_bytes, "the inflated pickle"),
            big_endian: false,
            pickle_has_crc: false,
            storage_crcs: Rc::default(),
        };
        if let Some(record) = archive.optional(source, &[root, b"byteorder"])? {
            reader.big_endian = match &reader.content(record)?[..] {
                b"little" => false,
                b"big" => true,
                other => {
                    return Err(corrupt!("its byteorder is {}, not little or big", quote(other)));
                }
            };
        }
        Ok(reader)
    }

    /// A small record's content, charged to the limits and checked against its CRC.
    fn content(&mut self, record: &Record) -> Result<Vec<u8>> {
        record.check_readable()?;
        self.inflated.spend(record.inflated())?;
        self.words.meter.hold(record.size)?;
        record.content(self.source)
    }

    /// Run a pickle whose storages are named `KEY` and `suffix`, in one of these folders.
    fn load(&mut self, pickle: &Record, folders: &'a [&[u8]], suffix: &'a [u8]) -> Result<Value> {
        let content = self.content(pickle)?;
        self.pickle_has_crc |= pickle.crc != 0;
        let saved = self.words.load(&mut Cursor::over(content))?;

        let Self { archive, root, big_endian, .. } = *self;
        let crcs = self.storage_crcs.clone();
        let next = Cell::new(0);
        self.words.find_storage = Some(Box::new(move |key| {
            for folder in folders {
                if let Some(index) =
                    archive.find_expecting(next.get(), &[root, folder, key, suffix])?
                {
                    next.set(index + 1);
                    let record = &archive.records()[index as usize];
                    record.check_readable()?;
                    crcs.note(record);
                    return Ok(Storage::whole(index, record.size, big_endian));
                }
            }
            let name = quote([root, folders[0], key, suffix].concat());
            Err(corrupt!("its storage, entry {name}, is missing"))
        }));
        self.words.resolve_new()?;
        Ok(saved)
    }

    fn table(self, format: &'static str, root: Value, constants: Value) -> Result<Table> {
        let skip_data = self.pickle_has_crc && self.storage_crcs.all_absent();
        Ok(Table { skip_data, ..Table::new(format, self.words, root, constants, self.parsing)? })
    }
}
