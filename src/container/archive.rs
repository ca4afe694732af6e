//! Archives of named records.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet};

use super::{tar, zip};
use crate::Result;
use crate::error::{corrupt, expect, quote};
use crate::limits::{Meter, Parsing};
use crate::memory::{SMALL, Watch, probe};
use crate::record::{Name, Record};
use crate::source::Source;

/// A name's byte as it is compared: torch ignores case, and Windows tools write backslashes.
pub(crate) fn fold(byte: &u8) -> u8 {
    if *byte == b'\\' { b'/' } else { byte.to_ascii_lowercase() }
}

/// The name that these parts make up, with each byte folded.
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
    /// By the folded name.
    by_name: HashMap<Name, Named>,
}

/// The first record with a folded name.
struct Named {
    index: u32,
    /// Whether others differ from it only in case. That is harmless, unless the name is needed.
    has_lookalikes: bool,
}

impl Archive {
    pub fn zip(source: &dyn Source, range: Range<u64>, parsing: &Parsing) -> Result<Self> {
        Self::new(zip::list_records(source, range, &mut Meter::new(parsing))?)
    }

    pub fn tar(source: &dyn Source, range: Range<u64>, parsing: &Parsing) -> Result<Self> {
        Self::new(tar::list_records(source, range, &mut Meter::new(parsing))?)
    }

    /// Index these records, less those that are folders. Two of one name are an error.
    pub fn new(mut records: Vec<Record>) -> Result<Self> {
        records.retain(|record| record.name.last().map(fold) != Some(b'/'));
        expect(i32::try_from(records.len()).is_ok(), "fewer records")?;
        let watch = Watch::new();
        let mut by_name = HashMap::new();
        by_name.try_reserve(records.len())?;
        let mut lookalikes = HashSet::default();
        for (index, record) in (0..).zip(&records) {
            watch.check()?;
            if record.name.len() > SMALL {
                probe(2 * record.name.len() as u64)?;
            }
            match by_name.entry(folded(&[&record.name])) {
                Entry::Vacant(vacant) => _ = vacant.insert(Named { index, has_lookalikes: false }),
                Entry::Occupied(mut taken) => {
                    taken.get_mut().has_lookalikes = true;
                    lookalikes.try_reserve(2)?;
                    lookalikes.insert(&records[taken.get().index as usize].name);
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

    pub fn records(&self) -> &Arc<Vec<Record>> {
        &self.records
    }

    /// The index of the record whose name is these parts, joined.
    pub fn find(&self, parts: &[&[u8]]) -> Result<Option<u32>> {
        match self.by_name.get(&folded(parts)) {
            Some(Named { has_lookalikes: true, .. }) => {
                let name = quote(parts.concat());
                Err(corrupt!("the archive has duplicate entries for {name}, so it is ambiguous"))
            }
            found => Ok(found.map(|named| named.index)),
        }
    }

    /// As `find`, but trying one record first: storages are usually asked for in their order.
    pub fn find_expecting(&self, index: u32, parts: &[&[u8]]) -> Result<Option<u32>> {
        let has_the_name = |record: &Record| {
            let mut parts = parts.iter().filter(|part| !part.is_empty());
            parts.try_fold(&record.name[..], |rest, part| rest.strip_prefix(*part)) == Some(&[])
        };
        let unambiguous = self.by_name.len() == self.records.len();
        if unambiguous && self.records.get(index as usize).is_some_and(has_the_name) {
            return Ok(Some(index));
        }
        self.find(parts)
    }

    /// As `find`, for a record that must be there.
    pub fn require(&self, parts: &[&[u8]]) -> Result<&Record> {
        let missing = || corrupt!("entry {} is missing", quote(parts.concat()));
        Ok(&self.records[self.find(parts)?.ok_or_else(missing)? as usize])
    }

    /// A record whose absence changes the result, so must not be mere damage to its name.
    pub fn optional(&self, source: &dyn Source, parts: &[&[u8]]) -> Result<Option<&Record>> {
        if let Some(index) = self.find(parts)? {
            return Ok(Some(&self.records[index as usize]));
        }
        let wanted = folded(parts);
        for other in self.records.iter().filter(|other| other.name.len() == wanted.len()) {
            let pairs = other.name.iter().map(fold).zip(&wanted);
            if pairs.filter(|&(found, &expected)| found != expected).count() == 1 {
                // This fails if the name in its local header is another.
                other.content_start(source)?;
            }
        }
        Ok(None)
    }
}
