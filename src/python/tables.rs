//! Archives and tables. They stay in Rust, and become columns when asked for.

use once_cell::race::OnceBox;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use super::arrays::{self, Array};
use super::sources::Handle;
use super::{columns, graph, list, text};
use crate::error::{collected, filled};
use crate::limits::Parsing;
use crate::record::Record;
use crate::tensor::{Device, Encoding, Problem, View};
use crate::{Result, container, formats, table};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

impl FromPyObject<'_, '_> for Parsing {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (max_bytes, max_objects, max_tensors, max_depth, roots) = object.extract()?;
        Ok(Self { max_bytes, max_objects, max_tensors, max_depth, roots })
    }
}

/// The fields of `pthrs._model.records.Record` after its source.
fn record_fields<'py>(py: Python<'py>, record: &Record) -> Object<'py> {
    let Record { start, end, size, packed, method, crc, .. } = *record;
    let (header, count) = columns::header_fields(record.header);
    (PyBytes::new(py, &record.name), start, end, size, packed, header, method, crc, count)
        .into_bound_py_any(py)
}

fn view_fields<'py>(py: Python<'py>, View { place, shape, strides }: &View) -> Object<'py> {
    let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
    (place.record, place.dtype.name(), place.offset, shape, strides, place.big_endian)
        .into_bound_py_any(py)
}

fn encoding_fields<'py>(py: Python<'py>, encoding: &Encoding) -> Object<'py> {
    let view = |view| view_fields(py, view);
    match encoding {
        Encoding::PerTensor { scale, zero_point } => {
            ("PerTensor", scale, zero_point).into_bound_py_any(py)
        }
        Encoding::PerChannel { scales, zero_points, axis } => {
            ("PerChannel", view(scales)?, view(zero_points)?, axis).into_bound_py_any(py)
        }
        Encoding::Nested { sizes, strides, offsets } => {
            ("Nested", view(sizes)?, view(strides)?, view(offsets)?).into_bound_py_any(py)
        }
        Encoding::Jagged { offsets, lengths, axis } => {
            ("Jagged", view(offsets)?, lengths.as_ref().map(view).transpose()?, axis)
                .into_bound_py_any(py)
        }
    }
}

fn parsed(py: Python<'_>, parse: impl FnOnce() -> Result<table::Table> + Send) -> PyResult<Table> {
    Ok(Table(py.detach(parse)?, OnceBox::new()))
}

#[pyfunction]
pub(super) fn parse_stream(
    py: Python<'_>,
    source: Handle,
    start: u64,
    end: u64,
    parsing: Parsing,
) -> PyResult<Table> {
    parsed(py, || formats::parse_stream(&source, start..end.max(start), &parsing))
}

#[pyfunction]
pub(super) fn zip_archive(
    py: Python<'_>,
    source: Handle,
    start: u64,
    end: u64,
) -> PyResult<Archive> {
    Ok(Archive(py.detach(|| container::Archive::zip(&source, start..end.max(start)))?))
}

#[pyfunction]
pub(super) fn tar_archive(
    py: Python<'_>,
    source: Handle,
    start: u64,
    end: u64,
) -> PyResult<Archive> {
    Ok(Archive(py.detach(|| container::Archive::tar(&source, start..end.max(start)))?))
}

#[pyfunction]
pub(super) fn listed_archive(records: columns::Tensors) -> PyResult<Archive> {
    let records = (0..records.len()).map(|at| records.record(at)).collect::<PyResult<_>>()?;
    Ok(Archive(container::Archive::new(records)?))
}

#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Archive(container::Archive);

#[pymethods]
impl Archive {
    fn records<'py>(&self, py: Python<'py>) -> PyResult<(Array<'py>, Bound<'py, PyBytes>)> {
        columns::of_records(py, self.0.records())
    }

    fn find<'py>(&self, py: Python<'py>, name: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0
            .find(&[name])?
            .map(|index| record_fields(py, &self.0.records()[index as usize]))
            .transpose()
    }

    fn roots(&self) -> Vec<&[u8]> {
        formats::roots(&self.0)
    }

    fn parse(
        &self,
        py: Python<'_>,
        source: Handle,
        root: &[u8],
        parsing: Parsing,
    ) -> PyResult<Table> {
        parsed(py, || formats::parse_zip(&self.0, &source, root, &parsing))
    }

    fn parse_package(
        &self,
        py: Python<'_>,
        source: Handle,
        root: &[u8],
        pickle: &[u8],
        parsing: Parsing,
    ) -> PyResult<Table> {
        parsed(py, || formats::parse_package(&self.0, &source, root, pickle, &parsing))
    }

    fn parse_tar(&self, py: Python<'_>, source: Handle, parsing: Parsing) -> PyResult<Table> {
        parsed(py, || formats::parse_tar(&self.0, &source, &parsing))
    }
}

#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Table(pub table::Table, OnceBox<Vec<u32>>);

impl Table {
    /// Found without a lock, which a forked child could inherit held.
    fn saved(&self) -> Result<&[u32]> {
        Ok(self.1.get_or_try_init(|| self.0.saved_tensors().map(Box::new))?)
    }
}

fn out_of_range() -> PyErr {
    PyIndexError::new_err("no such row, tensor or record")
}

#[pymethods]
impl Table {
    fn __len__(&self) -> usize {
        self.0.names.rows.len()
    }

    /// Its format, its root, the root's rivals, and whether it has no data, is followed by more,
    /// and has nested tensors.
    fn summary(&self) -> (&str, &[String], &[String], bool, bool, bool) {
        let table = &self.0;
        let (names, ragged) = (&table.names, table.graph.tensors.iter().any(|t| t.is_ragged()));
        (table.format, &names.root, &names.rivals, table.skip_data, table.continues, ragged)
    }

    fn names<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.names.iter().map(|name| text(py, name)))
    }

    /// The saved tensors as `columns::of_tensors` gives them, and each one's index. Then, for each
    /// name, its tensor's position among those, and whether it is one rank's part.
    fn columns<'py>(&self, py: Python<'py>) -> Object<'py> {
        let (indices, rows) = (self.saved()?, &self.0.names.rows);
        let mut positions = filled(self.0.graph.tensors.len(), 0)?;
        (0..).zip(indices).for_each(|(position, &index)| positions[index as usize] = position);
        let named = arrays::matrix(py, (2, rows.len()), |cells| {
            for (at, row) in rows.iter().enumerate() {
                cells[at] = positions[row.leaf.tensor as usize];
                cells[rows.len() + at] = row.leaf.partial.into();
            }
        })?;
        let saved = arrays::matrix(py, (1, indices.len()), |cells| {
            cells.iter_mut().zip(indices).for_each(|(cell, &index)| *cell = index.into());
        })?;
        (columns::of_tensors(py, &self.0, indices)?, saved, named).into_bound_py_any(py)
    }

    fn tensor<'py>(&self, py: Python<'py>, index: usize) -> Object<'py> {
        let tensor = self.0.graph.tensors.get(index).ok_or_else(out_of_range)?;
        let device = match tensor.device {
            Device::Cpu => "cpu".into(),
            Device::Meta => "meta".into(),
            Device::Named(name) => String::from_utf8_lossy(self.0.graph.arena.bytes(name)),
        };
        let problem = tensor.place.as_ref().err().map(|problem| match &**problem {
            Problem::Corrupt(text) => ("corrupt", &text[..]),
            Problem::Unsupported(text) => ("unsupported", &text[..]),
            Problem::Valueless(text) => ("valueless", *text),
        });
        let fields = (
            tensor.dtype.map(|dtype| dtype.name()),
            PyTuple::new(py, &tensor.shape)?,
            PyTuple::new(py, &tensor.strides)?,
            device,
            tensor.view().map(|view| view_fields(py, &view)).transpose()?,
            problem,
            tensor.conjugate,
            tensor.negative,
            tensor.encoding.as_ref().map(|encoding| encoding_fields(py, encoding)).transpose()?,
        );
        fields.into_bound_py_any(py)
    }

    fn record<'py>(&self, py: Python<'py>, index: u32) -> Object<'py> {
        let records = &self.0.graph.records;
        if (index as usize) < records.len() {
            record_fields(py, &records[index])
        } else {
            Err(out_of_range())
        }
    }

    fn heap<'py>(table: &Bound<'py, Self>) -> PyResult<Array<'py>> {
        arrays::heap(table)
    }

    fn globals<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyString>>> {
        let graph = &self.0.graph;
        let names = graph.arena.global_names().chain(graph.embedded_globals.iter().cloned());
        names.map(|name| text(py, &name)).collect()
    }

    fn saved_count(&self) -> PyResult<usize> {
        Ok(self.saved()?.len())
    }

    /// The saved object and the constants, as `pthrs._model.nodes`, with one of `leaves` standing
    /// for each saved tensor.
    fn graph<'py>(&self, leaves: &Bound<'py, PyList>) -> PyResult<[Bound<'py, PyAny>; 2]> {
        let mut by_index = collected(self.0.graph.tensors.iter().map(|_| None))?;
        for (&index, leaf) in self.saved()?.iter().zip(leaves) {
            by_index[index as usize] = Some(leaf);
        }
        graph::export(leaves.py(), &self.0.graph, [self.0.root, self.0.constants], &by_index)
    }
}
