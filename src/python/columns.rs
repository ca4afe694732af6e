//! Tables as matrices of integers: a row for each field, and a column for each tensor.
//! `pthrs._table.columns` says what the fields mean.

use std::ops::Range;

use foldhash::HashMap;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::arrays::{Array, Cells, matrix};
use super::sources::Handle;
use super::{Name, bytes, list, name, text};
use crate::DType;
use crate::formats::safetensors::{self, Entry};
use crate::memory::collected;
use crate::record::{self, Header, Record};
use crate::source::Source;
use crate::table::Table;
use crate::tensor::{Device, MAX_AXES, Tensor, row_major};

/// The rows before those of the sizes, the strides and the corner.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Source,
    Start,
    End,
    Size,
    Packed,
    Header,
    Method,
    Crc,
    Elements,
    NameStart,
    NameEnd,
    Record,
    DType,
    BigEndian,
    Offset,
    Axes,
    Device,
    Special,
}

/// With those that only the package uses.
const FIELDS: usize = 22;

pub(super) struct Matrix<'py> {
    pub size: [usize; 2],
    pub cells: Cells<'py>,
}

/// Room for a number for each axis.
pub(super) type Axes = [i64; MAX_AXES];

impl Matrix<'_> {
    /// Some rows of one column.
    #[inline]
    pub fn dims<'a>(&self, rows: Range<usize>, column: usize, room: &'a mut Axes) -> &'a [i64] {
        let dims = &mut room[..rows.len().min(MAX_AXES)];
        rows.zip(&mut *dims).for_each(|(row, dim)| *dim = self.cells.get(row, column));
        dims
    }
}

pub(super) fn malformed() -> PyErr {
    PyValueError::new_err("the columns are malformed")
}

pub(super) fn dtype_coded(code: i64) -> PyResult<DType> {
    DType::ALL.get(code as usize).copied().ok_or_else(malformed)
}

/// `pthrs._table.columns.Tensors`.
pub(super) struct Tensors<'py> {
    data: Matrix<'py>,
    text: Bound<'py, PyBytes>,
    pub sources: Bound<'py, PyList>,
}

impl<'py> FromPyObject<'_, 'py> for Tensors<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let part = |which| object.getattr(name(object.py(), which));
        let (text, sources) = (part(Name::Text)?.cast_into()?, part(Name::Sources)?.cast_into()?);
        let data: Matrix = part(Name::Data)?.extract()?;
        if data.size[0] < FIELDS { Err(malformed()) } else { Ok(Self { data, text, sources }) }
    }
}

impl Tensors<'_> {
    pub fn len(&self) -> usize {
        self.data.size[1]
    }

    #[inline]
    pub fn get(&self, field: Field, at: usize) -> i64 {
        self.data.cells.get(field as usize, at)
    }

    /// The sizes, the strides and the corner.
    #[inline]
    pub fn axes<'a>(&self, at: usize, room: &'a mut [Axes; 3]) -> PyResult<[&'a [i64]; 3]> {
        let (count, most) = (self.get(Field::Axes, at) as usize, (self.data.size[0] - FIELDS) / 3);
        if count > most.min(MAX_AXES) {
            return Err(malformed());
        }
        let [shape, strides, corner] = room;
        let dims = |first, room| self.data.dims(first..first + count, at, room);
        Ok([dims(FIELDS, shape), dims(FIELDS + most, strides), dims(FIELDS + 2 * most, corner)])
    }

    #[inline]
    pub fn record(&self, at: usize) -> PyResult<Record> {
        let get = |field| self.get(field, at) as u64;
        let name = get(Field::NameStart) as usize..get(Field::NameEnd) as usize;
        let name = record::Name::from_slice(self.text.as_bytes().get(name).ok_or_else(malformed)?);
        let [start, end, size, packed] =
            [Field::Start, Field::End, Field::Size, Field::Packed].map(get);
        let header = match get(Field::Header) {
            1 => Header::Zip,
            2 => Header::Count(get(Field::Elements)),
            3 => Header::Inline,
            _ => Header::Bare,
        };
        let (method, crc) = (get(Field::Method) as u16, get(Field::Crc) as u32);
        if start > end {
            return Err(malformed());
        }
        Ok(Record { name, start, end, size, packed, header, method, crc })
    }
}

/// A header's code, and its count of elements.
pub(super) fn header_fields(header: Header) -> (u64, u64) {
    match header {
        Header::Bare => (0, 0),
        Header::Zip => (1, 0),
        Header::Count(count) => (2, count),
        Header::Inline => (3, 0),
    }
}

/// One tensor's cells, in a matrix that is being filled.
struct Column<'a> {
    cells: &'a mut [i64],
    at: usize,
    count: usize,
}

impl Column<'_> {
    fn set(&mut self, row: usize, value: i64) {
        // Most are zero already, and a row that is never written takes no room in the cache.
        if value != 0 {
            self.cells[row * self.count + self.at] = value;
        }
    }

    /// Rows in turn. A number too large can only be a damaged size, and stays too large.
    fn set_from<const N: usize>(&mut self, first: Field, values: [u64; N]) {
        for (row, value) in (first as usize..).zip(values) {
            self.set(row, value.try_into().unwrap_or(i64::MAX));
        }
    }

    fn set_axes(&mut self, first: usize, most: usize, values: &[i64], padding: i64) {
        (0..most).for_each(|at| self.set(first + at, values.get(at).copied().unwrap_or(padding)));
    }

    /// The second source is the heap.
    fn set_record(&mut self, index: u32, record: &Record, text: &mut Vec<u8>) {
        let Record { start, end, size, packed, header, method, crc, .. } = *record;
        let (source, (header, elements)) = (header == Header::Inline, header_fields(header));
        self.set_from(Field::Source, [source.into(), start, end, size, packed, header]);
        let name_start = text.len() as u64;
        text.extend_from_slice(&record.name);
        self.set_from(Field::Method, [method.into(), crc.into(), elements]);
        self.set_from(Field::NameStart, [name_start, text.len() as u64, index.into()]);
    }
}

fn room_for(lengths: impl Iterator<Item = usize>) -> crate::Result<Vec<u8>> {
    let mut text = Vec::new();
    text.try_reserve_exact(lengths.sum())?;
    Ok(text)
}

/// Each record as a tensor of bytes, and the text of their names.
pub(super) fn of_records<'py>(
    py: Python<'py>,
    records: &[Record],
) -> PyResult<(Array<'py>, Bound<'py, PyBytes>)> {
    let (count, mut text) = (records.len(), room_for(records.iter().map(|r| r.name.len()))?);
    let data = matrix(py, (FIELDS + 3, count), |cells| {
        for (at, record) in records.iter().enumerate() {
            let mut column = Column { cells, at, count };
            column.set_record(at as u32, record, &mut text);
            column.set_from(Field::DType, [DType::UInt8 as u64, 0, 0, 1]);
            column.set(FIELDS, record.size.try_into().unwrap_or(i64::MAX));
            column.set(FIELDS + 1, 1);
        }
    })?;
    Ok((data, bytes(py, &text)?))
}

/// The tensors, their records' names, and their devices after the CPU. One that is not plain is
/// only marked, as special.
pub(super) fn of_tensors<'py>(
    py: Python<'py>,
    table: &Table,
    indices: &[u32],
) -> PyResult<(Array<'py>, Bound<'py, PyBytes>, Bound<'py, PyList>)> {
    let (graph, count) = (&table.graph, indices.len());
    let tensors = || indices.iter().map(|&index| graph.tensor(index));
    let placed = || tensors().filter_map(|tensor| Some((tensor, tensor.place.as_ref().ok()?)));
    let axes = placed().fold(1, |most, (tensor, _)| tensor.shape.len().max(most));
    let mut text = room_for(placed().map(|(_, place)| graph.records[place.record].name.len()))?;
    let mut devices = Labels::default();
    let label = |tensor: &Tensor| match tensor.device {
        Device::Named(name) => Some(graph.arena.bytes(name)),
        Device::Meta => Some(&b"meta"[..]),
        Device::Cpu => None,
    };
    tensors().filter_map(label).try_for_each(|label| devices.add(label))?;
    let data = matrix(py, (FIELDS + 3 * axes, count), |cells| {
        for (at, tensor) in tensors().enumerate() {
            let mut column = Column { cells, at, count };
            let device = label(tensor).map_or(0, |label| 1 + devices.0[label]);
            column.set_from(Field::Device, [device]);
            column.set_from(Field::Special, [tensor.plain().is_none().into()]);
            let Ok(place) = &tensor.place else {
                column.set_axes(FIELDS, axes, &[], 1);
                continue;
            };
            column.set_record(place.record, &graph.records[place.record], &mut text);
            let view = [place.dtype as u64, place.big_endian.into(), place.offset];
            column.set_from(Field::DType, view);
            column.set_from(Field::Axes, [tensor.shape.len() as u64]);
            column.set_axes(FIELDS, axes, &tensor.shape, 1);
            column.set_axes(FIELDS + axes, axes, &tensor.strides, 0);
        }
    })?;
    Ok((data, bytes(py, &text)?, devices.into_list(py)?))
}

/// Numbers for strings, of which there are few.
#[derive(Default)]
struct Labels<'a>(HashMap<&'a [u8], u64>);

impl<'a> Labels<'a> {
    fn add(&mut self, label: &'a [u8]) -> crate::Result<()> {
        let next = self.0.len() as u64;
        self.0.try_reserve(1)?;
        self.0.entry(label).or_insert(next);
        Ok(())
    }

    fn into_list(self, py: Python<'_>) -> PyResult<Bound<'_, PyList>> {
        let mut labels = collected(self.0.into_iter())?;
        labels.sort_unstable_by_key(|(_, number)| *number);
        list(py, labels.iter().map(|(label, _)| Ok(String::from_utf8_lossy(label))))
    }
}

type Safetensors<'py> =
    (Bound<'py, PyList>, Array<'py>, Bound<'py, PyBytes>, Vec<(String, String)>);

/// The names, columns, text and metadata of a safetensors file, unless it is unusual. Its header
/// lies from `start` to `data`.
#[pyfunction]
pub(super) fn parse_safetensors(
    py: Python<'_>,
    source: Handle,
    start: u64,
    data: u64,
    end: u64,
) -> PyResult<Option<Safetensors<'_>>> {
    let json = py.detach(|| source.read_vec(start, data.saturating_sub(start)))?;
    let header = py.detach(|| safetensors::header(&json, end.checked_sub(data)?));
    let Some(safetensors::Header { entries, metadata }) = header else { return Ok(None) };
    let (count, axes) = (entries.len(), entries.iter().fold(1, |n, e| e.shape.len().max(n)));
    let mut names = room_for(entries.iter().map(|entry| entry.name.len()))?;
    let columns = matrix(py, (FIELDS + 3 * axes, count), |cells| {
        for (at, Entry { name, dtype, shape, offsets: [begin, end] }) in entries.iter().enumerate()
        {
            let mut column = Column { cells, at, count };
            let record = Record::bare(name.as_bytes(), data + begin, end - begin);
            column.set_record(at as u32, &record, &mut names);
            column.set_from(Field::DType, [*dtype as u64, 0, 0, shape.len() as u64]);
            column.set_axes(FIELDS, axes, shape, 1);
            column.set_axes(FIELDS + axes, axes, &row_major(shape), 0);
        }
    })?;
    let listed = list(py, entries.iter().map(|entry| text(py, entry.name.as_bytes())))?;
    Ok(Some((listed, columns, bytes(py, &names)?, metadata.unwrap_or_default())))
}
