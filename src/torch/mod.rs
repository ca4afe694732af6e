//! What the calls in a pickle stand for: torch's and NumPy's vocabulary, and Python's own.

mod arrays;
mod interpreter;
pub(crate) mod layout;
mod reach;
mod storages;
mod tensors;
mod vocabulary;

pub(crate) use interpreter::Interpreter;
pub(crate) use reach::Reached;
pub(crate) use storages::{Storage, class_dtype, storage_dtype, storage_key, window};
pub(crate) use tensors::strided_v1;

use crate::pickle::{Arena, Item, Value};
use crate::record::Records;
use crate::tensor::{Dims, Tensor};

/// Keys, devices and the like. The bound keeps work on one that many calls share constant.
const LONGEST_LABEL: usize = 1000;

/// What a value stands for. An unknown call stands for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Meaning {
    Value(Value),
    Tensor(u32),
    Sparse(u32),
}

/// A sparse tensor, with its dense parts by name.
#[derive(Debug)]
pub(crate) struct Sparse {
    pub layout: &'static str,
    pub shape: Dims,
    pub parts: Vec<(&'static str, u32)>,
}

/// An arena, with the meaning of each call in it.
#[derive(Default)]
pub(crate) struct Graph {
    pub arena: Arena,
    pub records: Records,
    pub tensors: Vec<Tensor>,
    pub sparse: Vec<Sparse>,
    /// The globals of pickles that were embedded in the arena's own.
    pub embedded_globals: foldhash::HashSet<[Vec<u8>; 2]>,
    /// The state of each tensor that was saved with any.
    pub attributes: foldhash::HashMap<Meaning, Value>,
    meanings: Vec<Option<Meaning>>,
}

impl Graph {
    #[inline]
    pub fn meaning(&self, value: Value) -> Meaning {
        let known =
            if let Value::Call(index) = value { self.meanings[index as usize] } else { None };
        known.unwrap_or(Meaning::Value(value))
    }

    /// Whether a call is no pickle's, and was made only to have a meaning.
    pub fn is_stand_in(&self, call: u32) -> bool {
        let saved = &self.arena.calls[call as usize];
        saved.function == Value::None && self.arena.items(saved.args).is_empty()
    }

    /// The item that a value stands for, unless that is a tensor.
    #[inline]
    pub fn item(&self, value: Value) -> Option<Item<'_>> {
        if let Meaning::Value(value) = self.meaning(value) {
            Some(self.arena.get(value))
        } else {
            None
        }
    }

    pub fn tensor(&self, index: u32) -> &Tensor {
        &self.tensors[index as usize]
    }

    /// The qualified name of the global that a value stands for, or nothing.
    pub fn qualified(&self, value: Value) -> String {
        match self.meaning(value) {
            Meaning::Value(value) => qualified(&self.arena, value),
            _ => String::new(),
        }
    }
}

/// A global's `module.name` as today's Python, torch and NumPy spell it, or nothing.
pub(crate) fn qualified(arena: &Arena, value: Value) -> String {
    let Item::Global([module, name]) = arena.get(value) else { return String::new() };
    let module: &[u8] = match arena.bytes(module) {
        b"__builtin__" => b"builtins",
        b"copy_reg" => b"copyreg",
        b"torch.tensor" => b"torch._tensor",
        b"numpy.core.multiarray"
        | b"numpy.core._multiarray_umath"
        | b"numpy._core._multiarray_umath" => b"numpy._core.multiarray",
        b"numpy.core.numeric" => b"numpy._core.numeric",
        other => other,
    };
    String::from_utf8_lossy(&[module, b".", arena.bytes(name)].concat()).into_owned()
}

/// A short string of either Python.
#[inline]
pub(crate) fn label(item: Item<'_>) -> Option<&[u8]> {
    match item {
        Item::Text(text) | Item::OldText(text) if text.len() <= LONGEST_LABEL => Some(text),
        _ => None,
    }
}
