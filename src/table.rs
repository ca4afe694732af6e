//! What parsing a checkpoint gives: its named tensors, and the graph that they came from.

use std::sync::Arc;

use crate::Result;
use crate::limits::Parsing;
use crate::names::{self, Names};
use crate::pickle::Value;
use crate::record::Record;
use crate::tensor::Tensor;
use crate::torch::{Graph, Interpreter};

/// An archive's records, then those found while parsing, under one numbering.
#[derive(Default)]
pub(crate) struct Records {
    listed: Arc<Vec<Record>>,
    found: Vec<Record>,
}

impl Records {
    pub fn new(listed: Arc<Vec<Record>>) -> Self {
        Self { listed, found: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.listed.len() + self.found.len()
    }

    pub fn push(&mut self, record: Record) -> u32 {
        self.found.push(record);
        self.len() as u32 - 1
    }
}

impl std::ops::Index<u32> for Records {
    type Output = Record;

    fn index(&self, index: u32) -> &Record {
        let index = index as usize;
        self.listed.get(index).unwrap_or_else(|| &self.found[index - self.listed.len()])
    }
}

pub(crate) struct Table {
    pub format: &'static str,
    pub graph: Graph,
    /// The saved object, and the constants of a TorchScript archive.
    pub root: Value,
    pub constants: Value,
    pub names: Names,
    /// The file was saved without its storages' bytes.
    pub skip_data: bool,
    /// Another save follows in the same file.
    pub continues: bool,
}

impl Table {
    pub fn new(
        format: &'static str,
        words: Interpreter,
        root: Value,
        constants: Value,
        parsing: &Parsing,
    ) -> Result<Self> {
        let (graph, mut steps) = words.finish();
        let names = names::name_tensors(&graph, root, constants, parsing, &mut steps)?;
        Ok(Self { format, graph, root, constants, names, skip_data: false, continues: false })
    }

    pub fn tensor(&self, row: usize) -> &Tensor {
        self.graph.tensor(self.names.rows[row].leaf.tensor)
    }

    /// For each row, whether no other row uses its record.
    pub fn alone(&self) -> Vec<bool> {
        let record = |row| self.tensor(row).place.as_ref().ok().map(|place| place.record as usize);
        let mut users = vec![0_u8; self.graph.records.len()];
        let rows = 0..self.names.rows.len();
        for record in rows.clone().filter_map(record) {
            users[record] = users[record].saturating_add(1);
        }
        rows.map(|row| record(row).is_some_and(|record| users[record] == 1)).collect()
    }
}
