//! What parsing a checkpoint gives: its named tensors, and the graph that they came from.

use crate::Result;
use crate::limits::Parsing;
use crate::names::{self, Names};
use crate::pickle::Value;
use crate::tensor::Tensor;
use crate::torch::{Graph, Interpreter};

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
