//! The crate's own interface.

use std::fs::File;

use foldhash::HashMap;

use crate::container::{self, Archive};
use crate::convert::Conversion;
use crate::error::{quote, unsupported};
use crate::limits::Budget;
use crate::read::{self, Check, Tile, Tuning, Work};
use crate::record::{Header, LOCAL_SIGNATURE};
use crate::source::{Source, Span, grow};
use crate::table::Table;
use crate::tensor::{Tensor, elements};
use crate::{DType, Error, Limits, Result, formats};

/// An open torch ZIP, TorchScript archive, legacy stream, torch TAR or plain pickle.
///
/// It reads tensors whose stored elements are their values. Quantized, nested, conjugated and
/// negated ones are listed, but only the Python package computes their values.
pub struct Checkpoint {
    source: Box<dyn Source + Send>,
    table: Table,
    rows: HashMap<String, usize>,
    max_bytes: u64,
}

impl Checkpoint {
    /// Parse a file's metadata, reading no tensor.
    pub fn from_file(file: File, limits: &Limits) -> Result<Self> {
        let size = file.metadata()?.len();
        Self::open(Box::new(file), size, limits)
    }

    /// Parse a checkpoint that is in memory.
    pub fn from_bytes(bytes: Vec<u8>, limits: &Limits) -> Result<Self> {
        let size = bytes.len() as u64;
        Self::open(Box::new(bytes), size, limits)
    }

    fn open(source: Box<dyn Source + Send>, size: u64, limits: &Limits) -> Result<Self> {
        let (parsing, head) = (limits.parsing(size), source.read_vec(0, size.min(512))?);
        let table = if head.starts_with(LOCAL_SIGNATURE) {
            let archive = Archive::zip(&*source, 0..size, &parsing)?;
            let [root] = formats::roots(&archive)?[..] else {
                return Err(Error::NotACheckpoint("the ZIP has no data.pkl, or several".into()));
            };
            formats::parse_zip(&archive, &*source, root, &parsing)?
        } else if container::is_tar_header(&head) {
            formats::parse_tar(&Archive::tar(&*source, 0..size, &parsing)?, &*source, &parsing)?
        } else {
            formats::parse_stream(&*source, 0..size, &parsing)?
        };
        if table.skip_data {
            return Err(unsupported!("it was saved under skip_data, so it holds no values"));
        }
        let names = table.names.iter().map(|name| String::from_utf8_lossy(name).into_owned());
        let rows: HashMap<_, _> = names.zip(0..).collect();
        if rows.len() != table.names.rows.len() {
            return Err(unsupported!("two names differ only in characters that are not Unicode"));
        }
        Ok(Self { source, table, rows, max_bytes: parsing.max_bytes })
    }

    /// The tensors' dotted names, in saved order.
    pub fn names(&self) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
        self.table.names.iter().map(String::from_utf8_lossy)
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.rows.get(name).map(|&row| self.table.tensor(row))
    }

    /// A tensor's sizes, if there is one of this name.
    pub fn shape(&self, name: &str) -> Option<&[i64]> {
        self.tensor(name).map(|tensor| &tensor.shape[..])
    }

    /// A tensor's stored dtype, if there is one of this name and it declares one.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.tensor(name)?.dtype
    }

    /// A tensor's elements as `dtype`, in row-major order and native byte order.
    ///
    /// `dtype` is the stored one or, for real numbers, float64, float32, float16 or bfloat16.
    /// The storage's CRC is checked.
    pub fn read(&self, name: &str, dtype: DType) -> Result<Vec<u8>> {
        let missing = || std::io::Error::new(std::io::ErrorKind::NotFound, quote(name));
        let tensor = self.tensor(name).ok_or_else(missing)?;
        tensor.place.as_ref().map_err(|problem| problem.error())?;
        let place = tensor.plain().ok_or_else(|| unsupported!("{} is not plain", quote(name)))?;
        let conversion = Conversion::new(place.dtype, dtype, place.big_endian)?;
        let record = &self.table.graph.records[place.record];
        let size = elements(&tensor.shape).saturating_mul(dtype.width() as u64);
        let mut budget = Budget::new("max_bytes", self.max_bytes, "the bytes to produce");
        budget.spend(size.saturating_add(record.inflated()))?;

        let mut bytes = Vec::new();
        let out = grow(&mut bytes, size)?;
        let tile = Tile::contiguous(out, conversion, place.offset, &tensor.shape, &tensor.strides);
        let check = Some(Check::whole(record));
        let work = Work { source: 0, record, tiles: tile.into_iter().collect(), check };
        let heap = Span::whole(&self.table.graph.arena.heap);
        let source: &dyn Source =
            if record.header == Header::Inline { &heap } else { &*self.source };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
        let sources = [(source, Tuning::default())];
        let report = read::execute(&sources, &mut [work], threads, &mut |_| Ok(()))?;
        report.failures.into_iter().next().map_or(Ok(bytes), |(_, error)| Err(error))
    }
}
