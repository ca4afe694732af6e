//! Archives of named records, and the layouts that torch gives them.

use std::cell::Cell;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet};

use super::{legacy, tar, zip};
use crate::Result;
use crate::error::{corrupt, expect, quote};
use crate::limits::{Budget, Parsing};
use crate::pickle::{Cursor, Item, Value};
use crate::record::{Name, Record};
use crate::source::Source;
use crate::table::{Records, Table};
use crate::torch::{Interpreter, Storage};

const PICKLE: &[u8] = b"data.pkl";

/// torch ignores case, and Windows tools write backslashes.
fn fold(byte: &u8) -> u8 {
    if *byte == b'\\' { b'/' } else { byte.to_ascii_lowercase() }
}

fn folded(parts: &[&[u8]]) -> Name {
    let mut name = Name::from_elem(0, parts.iter().map(|part| part.len()).sum());
    let mut slots = name.iter_mut();
    for part in parts {
        part.iter().zip(slots.by_ref()).for_each(|(byte, slot)| *slot = fold(byte));
    }
    name
}

/// Records by name.
pub(crate) struct Archive {
    records: Arc<Vec<Record>>,
    /// The first record of each name, and whether others differ from it only in case. That is
    /// harmless, unless the name is needed.
    by_name: HashMap<Name, (u32, bool)>,
}

impl Archive {
    pub fn zip(source: &dyn Source, range: Range<u64>) -> Result<Self> {
        Self::new(zip::list_records(source, range)?)
    }

    pub fn tar(source: &dyn Source, range: Range<u64>) -> Result<Self> {
        Self::new(tar::list_records(source, range)?)
    }

    pub fn new(mut records: Vec<Record>) -> Result<Self> {
        records.retain(|record| record.name.last().map(fold) != Some(b'/'));
        expect(i32::try_from(records.len()).is_ok(), "fewer records")?;
        let mut by_name = HashMap::with_capacity(records.len());
        let mut lookalikes = HashSet::default();
        for (index, record) in (0..).zip(&records) {
            match by_name.entry(folded(&[&record.name])) {
                Entry::Vacant(vacant) => _ = vacant.insert((index, false)),
                Entry::Occupied(mut taken) => {
                    taken.get_mut().1 = true;
                    lookalikes.insert(&records[taken.get().0 as usize].name);
                    if !lookalikes.insert(&record.name) {
                        let name = quote(&record.name);
                        return Err(corrupt!(
                            "the archive has a duplicate entry {name}, so it is ambiguous"
                        ));
                    }
                }
            }
        }
        Ok(Self { records: Arc::new(records), by_name })
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The index of the record whose name is these parts, joined.
    pub fn find(&self, parts: &[&[u8]]) -> Result<Option<u32>> {
        match self.by_name.get(&folded(parts)) {
            Some((_, true)) => {
                let name = quote(parts.concat());
                Err(corrupt!("the archive has duplicate entries for {name}, so it is ambiguous"))
            }
            found => Ok(found.map(|&(index, _)| index)),
        }
    }

    /// As `find`, but trying one record first: storages are usually asked for in their order.
    fn find_expecting(&self, index: u32, parts: &[&[u8]]) -> Result<Option<u32>> {
        let is_it = |record: &Record| {
            let mut parts = parts.iter().filter(|part| !part.is_empty());
            parts.try_fold(&record.name[..], |rest, part| rest.strip_prefix(*part)) == Some(&[])
        };
        let unambiguous = self.by_name.len() == self.records.len();
        if unambiguous && self.records.get(index as usize).is_some_and(is_it) {
            return Ok(Some(index));
        }
        self.find(parts)
    }

    fn require(&self, parts: &[&[u8]]) -> Result<&Record> {
        let missing = || corrupt!("entry {} is missing", quote(parts.concat()));
        Ok(&self.records[self.find(parts)?.ok_or_else(missing)? as usize])
    }

    /// A record whose absence changes the result, so must not be mere damage to its name.
    fn optional(&self, source: &dyn Source, parts: &[&[u8]]) -> Result<Option<&Record>> {
        if let Some(index) = self.find(parts)? {
            return Ok(Some(&self.records[index as usize]));
        }
        let wanted = folded(parts);
        for other in self.records.iter().filter(|other| other.name.len() == wanted.len()) {
            if other.name.iter().zip(&wanted).filter(|&(one, two)| fold(one) != *two).count() == 1 {
                other.content_start(source)?;
            }
        }
        Ok(None)
    }

    /// The folders that hold a `data.pkl`, each empty or ending in a slash.
    pub fn roots(&self) -> Vec<&[u8]> {
        let names = self.records.iter().filter_map(|record| {
            let (root, file) = record.name.split_at(record.name.len().checked_sub(PICKLE.len())?);
            let whole = root.last().is_none_or(|last| fold(last) == b'/');
            (whole && file.eq_ignore_ascii_case(PICKLE)).then_some(root)
        });
        names.collect()
    }

    /// The torch ZIP or TorchScript archive under `root`.
    pub fn parse(&self, source: &dyn Source, root: &[u8], parsing: &Parsing) -> Result<Table> {
        let mut reader = Reader::new(self, source, root, parsing)?;
        // torch 1.4 kept its storages under another name.
        let saved = reader.load(self.require(&[root, PICKLE])?, &[b"data/", b"tensors/"], b"")?;
        let Some(record) = self.optional(source, &[root, b"constants.pkl"])? else {
            return reader.table("zip", saved, Value::None);
        };
        let constants = reader.load(record, &[b"constants/"], b"")?;
        expect(matches!(reader.words.item(constants), Item::Tuple(_)), "a tuple of constants")?;
        reader.table("torchscript", saved, constants)
    }

    /// One pickle of the torch.package under `root`.
    pub fn parse_package(
        &self,
        source: &dyn Source,
        root: &[u8],
        pickle: &[u8],
        parsing: &Parsing,
    ) -> Result<Table> {
        let mut reader = Reader::new(self, source, root, parsing)?;
        let saved = reader.load(self.require(&[pickle])?, &[b".data/"], b".storage")?;
        reader.table("package", saved, Value::None)
    }

    /// torch's oldest format.
    pub fn parse_tar(&self, source: &dyn Source, parsing: &Parsing) -> Result<Table> {
        let member =
            |name: &[u8]| self.require(&[name]).map(|r| Cursor::new(source, r.start..r.end));
        legacy::parse_tar(member(b"storages")?, member(b"tensors")?, member(b"pickle")?, parsing)
    }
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
    /// Whether any storage with data lacks a CRC, and whether any has one.
    storage_crcs: Rc<[Cell<bool>; 2]>,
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
            words: Interpreter::new(Records::new(archive.records.clone()), parsing),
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

    fn content(&mut self, record: &Record) -> Result<Vec<u8>> {
        record.check_readable()?;
        self.inflated.spend(record.inflated())?;
        record.content(self.source)
    }

    fn load(&mut self, pickle: &Record, folders: &'a [&[u8]], suffix: &'a [u8]) -> Result<Value> {
        let content = self.content(pickle)?;
        self.pickle_has_crc |= pickle.crc != 0;
        let saved = self.words.load(&mut Cursor::over(content))?;

        let Self { archive, root, big_endian, .. } = *self;
        let (crcs, next) = (self.storage_crcs.clone(), Cell::new(0));
        self.words.find_storage = Some(Box::new(move |key| {
            for folder in folders {
                if let Some(index) =
                    archive.find_expecting(next.get(), &[root, folder, key, suffix])?
                {
                    next.set(index + 1);
                    let record = &archive.records[index as usize];
                    record.check_readable()?;
                    if record.size > 0 {
                        crcs[usize::from(record.crc != 0)].set(true);
                    }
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
        let [without, with] = &*self.storage_crcs;
        let skip_data = self.pickle_has_crc && without.get() && !with.get();
        Ok(Table { skip_data, ..Table::new(format, self.words, root, constants, self.parsing)? })
    }
}
