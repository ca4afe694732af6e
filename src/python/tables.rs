//! Archives and tables. They stay in Rust, and become columns when asked for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use once_cell::race::OnceBox;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use super::arrays::{self, Array};
use super::calls::call;
use super::graph::{Detail, Selection};
use super::sources::Handle;
use super::{bytes, columns, graph, list, text};
use crate::limits::Parsing;
use crate::memory::{Growing, Watch, collected, filled};
use crate::names::Note;
use crate::record::Record;
use crate::tensor::{Device, Encoding, Problem, View};
use crate::torch::Reached;
use crate::{Result, container, formats, table};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

/// `pthrs._base.limits.Parsing`, and the `Budget` that its memory comes from.
pub(super) struct Bounds<'py>(Parsing, Bound<'py, PyAny>);

impl<'py> FromPyObject<'_, 'py> for Bounds<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (max_bytes, max_objects, max_tensors, max_depth, max_memory, left, roots, budget) =
            object.extract()?;
        let memory_left = Arc::new(AtomicU64::new(left));
        let parsing = Parsing {
            max_bytes,
            max_objects,
            max_tensors,
            max_depth,
            roots,
            max_memory,
            memory_left,
        };
        Ok(Self(parsing, budget))
    }
}

impl Bounds<'_> {
    /// Parse without the interpreter, and charge the budget whatever the outcome.
    fn run<T: Send>(self, parse: impl FnOnce(&Parsing) -> Result<T> + Send) -> PyResult<T> {
        let Self(parsing, budget) = &self;
        let before = parsing.memory_left.load(Relaxed);
        let outcome = budget.py().detach(|| parse(parsing));
        call(&budget.getattr("spend")?, (before - parsing.memory_left.load(Relaxed),))?;
        Ok(outcome?)
    }

    fn table(self, parse: impl FnOnce(&Parsing) -> Result<table::Table> + Send) -> PyResult<Table> {
        self.run(parse).map(|table| Table(table, OnceBox::new()))
    }
}

/// The fields of `pthrs._table.records.Record` after its source.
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

#[pyfunction]
pub(super) fn parse_stream(
    source: Handle,
    start: u64,
    end: u64,
    bounds: Bounds,
) -> PyResult<Table> {
    bounds.table(|parsing| formats::parse_stream(&source, start..end.max(start), parsing))
}

#[pyfunction]
pub(super) fn zip_archive(
    source: Handle,
    start: u64,
    end: u64,
    bounds: Bounds,
) -> PyResult<Archive> {
    bounds
        .run(|parsing| container::Archive::zip(&source, start..end.max(start), parsing))
        .map(Archive)
}

#[pyfunction]
pub(super) fn tar_archive(
    source: Handle,
    start: u64,
    end: u64,
    bounds: Bounds,
) -> PyResult<Archive> {
    bounds
        .run(|parsing| container::Archive::tar(&source, start..end.max(start), parsing))
        .map(Archive)
}

#[pyfunction]
pub(super) fn listed_archive(records: columns::Tensors) -> PyResult<Archive> {
    let (mut listed, watch) = (Vec::new(), Watch::new());
    for at in 0..records.len() {
        watch.check()?;
        listed.try_push(records.record(at)?)?;
    }
    Ok(Archive(container::Archive::new(listed)?))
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

    fn roots<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, formats::roots(&self.0)?.into_iter().map(|root| bytes(py, root)))
    }

    fn parse(&self, source: Handle, root: &[u8], bounds: Bounds) -> PyResult<Table> {
        bounds.table(|parsing| formats::parse_zip(&self.0, &source, root, parsing))
    }

    fn parse_package(
        &self,
        source: Handle,
        root: &[u8],
        pickle: &[u8],
        bounds: Bounds,
    ) -> PyResult<Table> {
        bounds.table(|parsing| formats::parse_package(&self.0, &source, root, pickle, parsing))
    }

    fn parse_tar(&self, source: Handle, bounds: Bounds) -> PyResult<Table> {
        bounds.table(|parsing| formats::parse_tar(&self.0, &source, parsing))
    }
}

#[pyclass(frozen, module = "pthrs._native")]
pub(super) struct Table(pub table::Table, OnceBox<(Vec<u32>, usize)>);

impl Table {
    /// Found without a lock, which a forked child could inherit held.
    fn saved(&self, py: Python<'_>) -> Result<&(Vec<u32>, usize)> {
        self.1.get_or_try_init(|| py.detach(|| self.0.saved_tensors()).map(Box::new))
    }

    /// For each of the graph's tensors, the one of `leaves` that stands for it, if it is saved.
    pub(super) fn by_index<'py>(
        &self,
        leaves: &Bound<'py, PyList>,
    ) -> Result<Vec<Option<Bound<'py, PyAny>>>> {
        let mut by_index = collected(self.0.graph.tensors.iter().map(|_| None))?;
        for (&index, leaf) in self.saved(leaves.py())?.0.iter().zip(leaves) {
            by_index[index as usize] = Some(leaf);
        }
        Ok(by_index)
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
    /// has nested tensors, and throws a call's result away.
    fn summary(&self) -> (&str, &[String], &[String], bool, bool, bool, bool) {
        let table = &self.0;
        let (names, ragged) = (&table.names, table.graph.tensors.iter().any(|t| t.is_ragged()));
        let (skip_data, discards) = (table.skip_data, !table.graph.arena.effects.is_empty());
        (table.format, &names.root, &names.rivals, skip_data, table.continues, ragged, discards)
    }

    fn names<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.names.iter().map(|name| text(py, name)))
    }

    /// The saved tensors as `columns::of_tensors` gives them, and each one's index. Then, for each
    /// name, its tensor's position among those, and whether it is one rank's part.
    fn columns<'py>(&self, py: Python<'py>) -> Object<'py> {
        let (indices, rows) = (&self.saved(py)?.0, &self.0.names.rows);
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

    fn globals<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let graph = &self.0.graph;
        let embedded = graph.embedded_globals.iter().map(|[module, name]| [&**module, &**name]);
        let mut distinct = foldhash::HashMap::default();
        distinct
            .try_extend(graph.arena.named_globals().chain(embedded).map(|parts| (parts, ())))?;
        list(py, distinct.keys().map(|parts| text(py, &parts.join(&b'.'))))
    }

    /// Each note's kind and name, and then a function's name or where bytes are in the heap.
    fn notes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let graph = &self.0.graph;
        let fields = |(name, note): &(Vec<u8>, Note)| {
            let (kind, function, span) = match *note {
                Note::Storage(function) => ("storage", graph.qualified(function), 0..0),
                Note::Bytes(value) => ("bytes", String::new(), graph.arena.span(value)),
                Note::Attributes => ("attributes", String::new(), 0..0),
                Note::Part => ("part", String::new(), 0..0),
            };
            Ok((kind, text(py, name)?, function, span.start, span.end))
        };
        list(py, self.0.names.notes.iter().map(fields))
    }

    /// How many of the columns are for tensors in the saved structure.
    fn saved_count(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.saved(py)?.1)
    }

    /// The saved object and the constants, as `pthrs._graph.nodes`, with one of `leaves` standing
    /// for each saved tensor. It keeps `"all"` calls, or none.
    fn graph<'py>(&self, leaves: &Bound<'py, PyList>, keep: &str) -> PyResult<Bound<'py, PyList>> {
        let (graph, roots) = (&self.0.graph, [self.0.root, self.0.constants]);
        let kept = if keep == "all" { self.0.reached()? } else { Reached::default() };
        let details = Selection::whole(kept)?.details;
        graph::export(leaves.py(), graph, &roots, &self.by_index(leaves)?, &details)
    }

    /// The saved object, the constants and the effects, with every call kept. Then a leaf for each
    /// tensor and storage, their columns, each one's index and whether it is a storage, how many
    /// are the table's own, and the protocol.
    fn lossless<'py>(&self, py: Python<'py>) -> Object<'py> {
        self.lossless_fields(py, Export::Lossless)
    }

    /// As `lossless`, with plain data already built. Calls that say no more than the columns do are
    /// left out. With `for_values` so are an array's bytes, and it cannot be pickled again.
    fn compact<'py>(&self, py: Python<'py>, for_values: bool) -> Object<'py> {
        self.lossless_fields(py, if for_values { Export::Values } else { Export::Compact })
    }
}

/// The graphs that have the fields of `pthrs._table.lossless.Lossless`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Export {
    Lossless,
    Compact,
    Values,
}

impl Table {
    fn lossless_fields<'py>(&self, py: Python<'py>, export: Export) -> Object<'py> {
        let graph = &self.0.graph;
        let effects = graph.arena.effects.iter().copied();
        let roots = collected([self.0.root, self.0.constants].into_iter().chain(effects))?;
        let Selection { details, mut tensors } = match export {
            Export::Values => Selection::reachable(graph, &roots, Detail::for_values)?,
            Export::Compact => Selection::reachable(graph, &roots, Detail::for_pickling)?,
            Export::Lossless => Selection::whole(self.0.reached()?)?,
        };

        // The table's tensors keep their slots, and any others that the calls reach follow them.
        let named = &self.saved(py)?.0;
        for &index in named {
            tensors[index as usize] = false;
        }
        let others = (0..).zip(tensors).filter_map(|(index, reached)| reached.then_some(index));
        let indices = collected(named.iter().copied().chain(others))?;
        let leaves = list(py, indices.iter().map(|_| py.get_type::<PyAny>().call0()))?;
        let mut by_index = filled(graph.tensors.len(), None)?;
        for (&index, leaf) in indices.iter().zip(&leaves) {
            by_index[index as usize] = Some(leaf);
        }
        let facts = arrays::matrix(py, (2, indices.len()), |cells| {
            for (at, &index) in indices.iter().enumerate() {
                cells[at] = index.into();
                cells[indices.len() + at] = graph.tensor(index).is_storage.into();
            }
        })?;

        let roots = match export {
            Export::Lossless => graph::export(py, graph, &roots, &by_index, &details)?,
            _ => graph::export_compact(py, graph, &roots, &by_index, &details)?,
        };
        let columns = columns::of_tensors(py, &self.0, &indices)?;
        (roots, leaves, columns, facts, named.len(), graph.arena.protocol).into_bound_py_any(py)
    }
}
