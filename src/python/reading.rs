//! Read plans, from Python's description of them or straight from a table.

use std::collections::HashMap;

use numpy::PyArrayDescr;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::arrays::{self, Array};
use super::sources::{Lent, PySource};
use super::tables::Table;
use super::{dtype_named, exception, passing_through};
use crate::convert::Conversion;
use crate::read::{self, Tile, Tuning, Work};
use crate::record::{Header, Name, Record, STORED};
use crate::tensor::{Place, Tensor, check_shape, elements};
use crate::{DType, Result};

/// Below this, releasing the interpreter costs more than a CRC does.
const LONG_CRC: usize = 64 << 10;
/// NumPy 1 has no more axes than this; the package words the error for more.
const PORTABLE_AXES: usize = 32;

type Failures = Vec<(usize, Py<PyAny>)>;

impl<'py> FromPyObject<'_, 'py> for Record {
    type Error = PyErr;

    /// From `pthrs._records.Record`, whose source the caller passes apart.
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        type Fields<'py> =
            (Bound<'py, PyAny>, Bound<'py, PyAny>, u64, u64, u64, u64, u8, u16, u32, u64);
        let (_, name, start, end, size, packed, header, method, crc, count): Fields<'py> =
            object.extract()?;
        let header = match header {
            1 => Header::Zip,
            2 => Header::Count(count),
            3 => Header::Inline,
            _ => Header::Bare,
        };
        if start > end {
            return Err(PyValueError::new_err("a record ends before it starts"));
        }
        Ok(Self {
            name: Name::from_slice(name.extract()?),
            start,
            end,
            size,
            packed,
            header,
            method,
            crc,
        })
    }
}

/// `pthrs._backend.Tuning`.
#[derive(FromPyObject)]
pub(super) struct Settings(usize, u64, u64, Option<Py<PyAny>>);

fn run<'a>(
    py: Python<'_>,
    source: &'a PySource,
    works: Vec<Work<'a>>,
    settings: Settings,
) -> PyResult<Failures> {
    let Settings(threads, block, gap, progress) = settings;
    let tuning = Tuning { threads, block: block.clamp(1, 1 << 30), gap };
    let mut observe = |fraction: f64| {
        Python::attach(|py| {
            py.check_signals()?;
            progress.as_ref().map_or(Ok(()), |progress| progress.call1(py, (fraction,)).map(drop))
        })
        .map_err(passing_through)
    };
    let failures = py.detach(|| read::execute(source, works, &tuning, &mut observe))?;
    Ok(failures.into_iter().map(|(position, error)| (position, exception(py, error))).collect())
}

/// A record's position, then a view of it, the target dtype and the output.
#[derive(FromPyObject)]
pub(super) struct Job<'py>(u32, String, u64, Vec<i64>, Vec<i64>, bool, String, Array<'py>);

/// Gives the positions of the records that failed, each with its error.
#[pyfunction]
pub(super) fn execute(
    py: Python<'_>,
    source: PySource,
    records: Vec<(Record, bool)>,
    jobs: Vec<Job>,
    settings: Settings,
) -> PyResult<Failures> {
    let mut works: Vec<_> = records
        .iter()
        .map(|(record, check)| Work { record, tiles: SmallVec::new(), check: *check })
        .collect();
    for Job(record, dtype, offset, shape, strides, big_endian, target, out) in &jobs {
        let work = works
            .get_mut(*record as usize)
            .ok_or_else(|| PyValueError::new_err("no such record"))?;
        let place = Place {
            record: *record,
            dtype: dtype_named(dtype)?,
            big_endian: *big_endian,
            offset: *offset,
        };
        check_shape(shape, strides)?;
        place.checked(work.record.size.saturating_sub(*offset), place.dtype, 0, shape, strides)?;
        let conversion = Conversion::new(place.dtype, dtype_named(target)?, *big_endian)?;
        work.tiles.extend(arrays::output(out, conversion, *offset, shape, strides)?);
    }
    run(py, &source, works, settings)
}

/// Where each record's content starts, or the error in its header.
#[pyfunction]
pub(super) fn locate(
    py: Python<'_>,
    source: PySource,
    records: Vec<Record>,
) -> PyResult<Vec<Py<PyAny>>> {
    let starts: Result<Vec<_>> = py.detach(|| {
        let located = records.iter().map(|record| match record.content_start(&source) {
            Err(error) if !error.is_local() => Err(error),
            outcome => Ok(outcome),
        });
        located.collect()
    });
    let convert = |start: Result<u64>| {
        start.map_or_else(
            |error| Ok(exception(py, error)),
            |start| pyo3::IntoPyObjectExt::into_py_any(start, py),
        )
    };
    starts?.into_iter().map(convert).collect()
}

#[pyfunction]
pub(super) fn crc32(py: Python<'_>, data: Lent, value: u32) -> u32 {
    let (bytes, mut crc) = (data.bytes(), crc32fast::Hasher::new_with_initial(value));
    if bytes.len() < LONG_CRC {
        crc.update(bytes)
    } else {
        py.detach(|| crc.update(bytes))
    }
    crc.finalize()
}

struct Taken {
    position: usize,
    row: usize,
    place: Place,
    conversion: Conversion,
}

impl Taken {
    /// Where in the source its elements start, if the stored bytes are the result. A fault in the
    /// record is left for the copy to report.
    fn mappable_at(&self, table: &crate::table::Table, source: &PySource) -> Option<u64> {
        let record = &table.graph.records[self.place.record];
        let same = self.conversion.is_copy() && record.method == STORED;
        Some(same.then(|| record.content_start(source))?.ok()? + self.place.offset)
    }
}

/// Whole, plain tensors that are alone in their records, read with no Python work for each.
#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Batch {
    table: Py<Table>,
    taken: Vec<Taken>,
    /// The positions, among the rows asked for, that are left to the caller.
    #[pyo3(get)]
    rest: Vec<usize>,
    #[pyo3(get)]
    nbytes: u128,
    #[pyo3(get)]
    inflated: u128,
}

#[cfg(target_os = "linux")]
impl Batch {
    fn slabs<'py>(&self) -> Option<super::slabs::Slabs<'py>> {
        let table = &self.table.get().0;
        super::slabs::Slabs::new(self.taken.iter().map(|taken| {
            let count = usize::try_from(elements(&table.tensor(taken.row).shape));
            count.unwrap_or(usize::MAX).saturating_mul(taken.conversion.to.width())
        }))
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(
        table: Py<Table>,
        rows: Option<Vec<usize>>,
        targets: HashMap<String, String>,
    ) -> PyResult<Self> {
        let target =
            |dtype: &DType| targets.get(dtype.name()).map(|name| dtype_named(name)).transpose();
        let targets = DType::ALL.iter().map(target).collect::<PyResult<Vec<_>>>()?;
        let (parsed, alone) = (&table.get().0, table.get().alone());
        let rows = rows.unwrap_or_else(|| (0..alone.len()).collect());
        let (mut taken, mut rest, mut nbytes, mut inflated) =
            (Vec::with_capacity(rows.len()), Vec::new(), 0, 0);
        for (position, row) in rows.into_iter().enumerate() {
            let plain = || {
                let tensor = alone.get(row)?.then(|| parsed.tensor(row))?;
                let place = tensor.plain()?;
                let conversion =
                    Conversion::new(place.dtype, targets[place.dtype as usize]?, place.big_endian)
                        .ok()?;
                let in_source = parsed.graph.records[place.record].header != Header::Inline;
                let usual =
                    tensor.shape.len() <= PORTABLE_AXES && !parsed.names.rows[row].leaf.partial;
                (in_source && usual).then_some(Taken { position, row, place, conversion })
            };
            let Some(entry) = plain() else {
                rest.push(position);
                continue;
            };
            nbytes += u128::from(elements(&parsed.tensor(row).shape))
                * entry.conversion.to.width() as u128;
            inflated += u128::from(parsed.graph.records[entry.place.record].inflated());
            taken.push(entry);
        }
        Ok(Self { table, taken, rest, nbytes, inflated })
    }

    /// An array or `None` for each position, and the positions that failed. Given a `mapping` of
    /// the whole source, the arrays are views of it where they can be.
    fn run<'py>(
        &self,
        py: Python<'py>,
        source: PySource,
        verify: Option<bool>,
        mapping: Option<Array<'py>>,
        settings: Settings,
    ) -> PyResult<(Vec<Option<Array<'py>>>, Failures)> {
        let table = &self.table.get().0;
        let starts = match mapping {
            Some(_) => py.detach(|| {
                self.taken.iter().map(|taken| taken.mappable_at(table, &source)).collect()
            }),
            None => Vec::new(),
        };
        let mut dtypes = vec![None; DType::ALL.len()];
        let mut results = vec![None; self.taken.len() + self.rest.len()];
        let mut mapped = vec![false; self.taken.len()];
        #[cfg(target_os = "linux")]
        let mut slabs = mapping.is_none().then(|| self.slabs()).flatten();
        for (index, Taken { position, row, conversion, .. }) in self.taken.iter().enumerate() {
            let dtype = match &mut dtypes[conversion.to as usize] {
                Some(known) => known,
                slot => slot.insert(PyArrayDescr::new(py, conversion.to.name())?),
            };
            let Tensor { shape, strides, .. } = table.tensor(*row);
            let view = match (&mapping, starts.get(index)) {
                (Some(mapping), Some(&Some(start))) => {
                    arrays::view(mapping, start, shape, strides, dtype)?
                }
                _ => None,
            };
            mapped[index] = view.is_some();
            #[cfg(target_os = "linux")]
            let view = slabs.as_mut().map_or(Ok(view), |slabs| slabs.take(shape, dtype))?;
            results[*position] = Some(view.map_or_else(|| arrays::allocate(shape, dtype), Ok)?);
        }

        let (mut works, mut positions) = (Vec::with_capacity(self.taken.len()), Vec::new());
        for ((taken, out), mapped) in self.taken.iter().zip(results.iter().flatten()).zip(mapped) {
            let Taken { position, row, place, conversion } = *taken;
            let (tensor, record) = (table.tensor(row), &table.graph.records[place.record]);
            let tile = match (mapped, verify) {
                (true, Some(true)) => None,
                (true, _) => continue,
                (false, _) => {
                    arrays::output(out, conversion, place.offset, &tensor.shape, &tensor.strides)?
                }
            };
            let check =
                verify.unwrap_or_else(|| tile.as_ref().map_or(0, Tile::coverage) >= record.size);
            works.push(Work { record, tiles: tile.into_iter().collect(), check });
            positions.push(position);
        }
        let mut failures = run(py, &source, works, settings)?;
        for (index, _) in &mut failures {
            *index = positions[*index];
            results[*index] = None;
        }
        Ok((results, failures))
    }
}
