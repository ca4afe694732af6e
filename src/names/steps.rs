//! The steps that lead from each kind of value to the tensors within it.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};

use super::keys::{self, Key};
use super::{Leaf, Note};
use crate::Result;
use crate::limits::Meter;
use crate::memory::{Growing, collected};
use crate::pickle::{Call, Item, Node, Value};
use crate::torch::{Graph, Meaning};

const SCRIPT_OBJECT: &str = "torch.ScriptObject";
const COMPILED_MODULE: &str = "torch._dynamo.eval_frame.OptimizedModule";
const DTENSORS: [&str; 4] = [
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
    "torch.distributed._tensor.DTensor",
    "torch.distributed._tensor.api.DTensor",
];
const SHARDED_TENSORS: [&str; 4] = [
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor",
    "torch.distributed._shard.sharded_tensor.ShardedTensor",
    "torch.distributed._sharded_tensor.api.ShardedTensor",
    "torch.distributed._sharded_tensor.ShardedTensor",
];
const MODULE_PARTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];
const MASKED_ARRAY: &str = "numpy.ma.core._mareconstruct";
/// How far into an argument a storage is looked for.
const INNER_ARGUMENTS: usize = 16;
const SHORTEST_CHECKPOINT: usize = 48;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Mapping,
    Module,
    Other,
}

/// One step of a name, written out only if it turns out to lead to a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// None: the value stands in its parent's place.
    Through,
    Position(u32),
    Constant(u32),
    Key {
        key: Value,
        position: u32,
    },
    Label(&'static str),
}

impl Step {
    #[inline]
    pub fn text(self, graph: &Graph) -> Cow<'_, [u8]> {
        let written = |text: String| Cow::Owned(text.into_bytes());
        match self {
            Self::Through => Cow::Borrowed(&[]),
            Self::Position(position) => written(position.to_string()),
            Self::Constant(position) => written(format!("c{position}")),
            Self::Label(label) => label.as_bytes().into(),
            Self::Key { key, position } => graph
                .item(key)
                .and_then(keys::text)
                .unwrap_or_else(|| written(position.to_string())),
        }
    }

    pub fn is(self, graph: &Graph, text: &str) -> bool {
        *self.text(graph) == *text.as_bytes()
    }
}

/// Where a step leads.
#[derive(Clone, Copy)]
pub(super) enum Child {
    Meaning(Meaning),
    /// A DTensor's own part.
    Partial(u32),
    /// A TorchScript archive's tuple of constants.
    Constants(Value),
    /// One of a tensor's attributes.
    Attribute(Meaning),
    /// An attribute of a module, or a value within one. Its tensors have no names, and it is
    /// searched only for bytes that may hold a checkpoint, which is how some modules keep a child.
    Unnamed(Value),
    /// A tensor without its attributes.
    Bare(u32),
    Note(Note),
}

pub(super) type Steps = Vec<(Step, Child)>;

pub(super) enum Shape {
    Leaf(Leaf),
    Note(Note),
    Fork(Kind, Steps),
    Barren,
}

pub(super) struct Describer<'a> {
    pub graph: &'a Graph,
    pub meter: &'a mut Meter,
}

impl<'a> Describer<'a> {
    pub fn child(&self, value: Value) -> Child {
        Child::Meaning(self.graph.meaning(value))
    }

    fn item(&self, child: Child) -> Option<Item<'a>> {
        if let Child::Meaning(Meaning::Value(value)) = child {
            Some(self.graph.arena.get(value))
        } else {
            None
        }
    }

    /// A key that repeats keeps its first place and its last value, as in a dict.
    fn keyed(&mut self, entries: &[Value]) -> Result<Steps> {
        let (mut steps, mut places) = (Steps::new(), HashMap::new());
        steps.try_reserve_exact(entries.len() / 2)?;
        places.try_reserve(entries.len() / 2)?;
        for pair in entries.chunks_exact(2) {
            let (key, child) = (self.graph.item(pair[0]).and_then(Key::of), self.child(pair[1]));
            let length = match key {
                Some(Key::Text(bytes) | Key::Bytes(bytes)) => bytes.len() as u64,
                Some(Key::Big(number)) => number.bits(),
                _ => 0,
            };
            self.meter.steps(1 + length / 64)?;
            let next = steps.len() as u32;
            let position = key.map_or(next, |key| *places.entry(key).or_insert(next));
            match steps.get_mut(position as usize) {
                Some(earlier) => earlier.1 = child,
                None => steps.push((Step::Key { key: pair[0], position }, child)),
            }
        }
        Ok(steps)
    }

    fn numbered(&mut self, items: &[Value], first: usize, step: fn(u32) -> Step) -> Result<Steps> {
        self.meter.steps(items.len() as u64)?;
        collected((first as u32..).zip(items).map(|(at, &item)| (step(at), self.child(item))))
    }

    /// A state that is a dict, or a dict and slots.
    fn attributes(&mut self, state: Option<Item>) -> Result<Option<Steps>> {
        let (dict, slots) = match state {
            Some(Item::Dict(dict)) => (dict, &[][..]),
            Some(Item::Tuple(&[dict, slots])) => {
                match (self.graph.item(dict), self.graph.item(slots)) {
                    (Some(Item::Dict(dict)), Some(Item::Dict(slots))) => (dict, slots),
                    (Some(Item::None), Some(Item::Dict(slots))) => (&[][..], slots),
                    _ => return Ok(None),
                }
            }
            _ => return Ok(None),
        };
        let mut steps = self.keyed(dict)?;
        steps.try_extend(self.keyed(slots)?)?;
        Ok(Some(steps))
    }

    fn module(&mut self, attributes: &Steps) -> Result<Option<Steps>> {
        let graph = self.graph;
        let field = |name| self.item(attributes.iter().rfind(|(step, _)| step.is(graph, name))?.1);
        let Some(Item::Dict(parameters)) = field("_parameters") else { return Ok(None) };
        let Some(Item::Dict(children)) = field("_modules") else { return Ok(None) };
        let buffers = if let Some(Item::Dict(buffers)) = field("_buffers") { buffers } else { &[] };
        let transient: Vec<_> = match field("_non_persistent_buffers_set") {
            Some(Item::Set { items, .. }) => {
                collected(items.iter().flat_map(|&name| [name, Value::None]))?
            }
            _ => Vec::new(),
        };
        let mut skipped = HashMap::new();
        for (step, _) in self.keyed(&transient)? {
            self.meter.hold(0)?;
            skipped.try_push((step.text(graph), ()))?;
        }
        let mut steps = self.keyed(parameters)?;
        steps.try_extend(
            self.keyed(buffers)?
                .into_iter()
                .filter(|(step, _)| !skipped.contains_key(&step.text(graph))),
        )?;
        steps.try_extend(attributes.iter().copied().filter(
            |&(_, child)| match self.item(child) {
                Some(Item::Call(call)) => graph.qualified(call.function) == SCRIPT_OBJECT,
                _ => false,
            },
        ))?;
        self.without_attributes(&mut steps)?;
        steps.try_extend(self.keyed(children)?)?;
        let is_part = |step: Step| MODULE_PARTS.iter().any(|part| step.is(graph, part));
        let unnamed = attributes.iter().filter_map(|&edge| self.unnamed(edge));
        steps.try_extend(unnamed.filter(|&(step, _)| !is_part(step)))?;
        Ok(Some(steps))
    }

    /// The step as an unnamed one, if it leads to bytes or to a plain container that may hold some.
    fn unnamed(&self, (step, child): (Step, Child)) -> Option<(Step, Child)> {
        let Child::Meaning(Meaning::Value(value)) = child else { return None };
        let may_hold_bytes = match self.graph.arena.get(value) {
            Item::Dict(items) | Item::List(items) | Item::Tuple(items) => !items.is_empty(),
            Item::Bytes(_) | Item::ByteArray(_) | Item::OldText(_) => true,
            _ => false,
        };
        may_hold_bytes.then_some((step, Child::Unnamed(value)))
    }

    fn describe_unnamed(&mut self, value: Value) -> Result<Shape> {
        Ok(match self.describe(Child::Meaning(Meaning::Value(value)))? {
            Shape::Fork(_, steps) => {
                let unnamed = steps.into_iter().filter_map(|edge| self.unnamed(edge));
                Shape::Fork(Kind::Other, collected(unnamed)?)
            }
            other => other,
        })
    }

    /// As `state_dict()` leaves them out, but with a note of those that are tensors.
    fn without_attributes(&mut self, steps: &mut Steps) -> Result<()> {
        let graph = self.graph;
        for at in 0..steps.len() {
            if let (step, Child::Meaning(meaning @ Meaning::Tensor(tensor))) = steps[at]
                && let Some(&state) = graph.attributes.get(&meaning)
            {
                steps[at].1 = Child::Bare(tensor);
                let attributes = self.attributes(graph.item(state))?.unwrap_or_default();
                if attributes
                    .iter()
                    .any(|(_, child)| matches!(child, Child::Meaning(Meaning::Tensor(_))))
                {
                    steps.try_push((step, Child::Note(Note::Attributes)))?;
                }
            }
        }
        Ok(())
    }

    fn call(&mut self, call: &Call) -> Result<Shape> {
        let graph = self.graph;
        let (class, state) = (graph.qualified(call.function), graph.item(call.state()));
        let args = graph.arena.items(call.args);
        if let (SCRIPT_OBJECT, Some(Item::Tuple(&[first, ..]) | Item::List(&[first, ..]))) =
            (&*class, state)
        {
            return Ok(Shape::Fork(Kind::Other, vec![(Step::Through, self.child(first))]));
        }
        if class == MASKED_ARRAY && !call.entries().is_empty() {
            return Ok(Shape::Fork(Kind::Other, self.keyed(call.entries())?));
        }
        let attributes = self.attributes(state)?;
        if let Some(attributes) = &attributes
            && let Some(steps) = self.module(attributes)?
        {
            return Ok(Shape::Fork(Kind::Module, steps));
        }
        if let (COMPILED_MODULE, &[module, ..]) = (&*class, args) {
            return Ok(Shape::Fork(
                Kind::Module,
                vec![(Step::Label("_orig_mod"), self.child(module))],
            ));
        }
        let last = match (attributes, state) {
            (Some(steps), _) if DTENSORS.contains(&&*class) => {
                return Ok(Shape::Fork(Kind::Other, local_part(graph, steps)));
            }
            (Some(steps), _) => steps,
            (None, Some(Item::Tuple(items) | Item::List(items))) => {
                self.numbered(items, 0, Step::Position)?
            }
            (None, _) => vec![(Step::Label("state"), self.child(call.state()))],
        };
        let mut steps = self.numbered(args, 0, Step::Position)?;
        steps.try_extend(self.numbered(call.items(), args.len(), Step::Position)?)?;
        steps.try_extend(self.keyed(call.entries())?)?;
        steps.try_extend(last)?;
        let note = if SHARDED_TENSORS.contains(&&*class) {
            Some(Note::Part)
        } else {
            self.raw_storage(call)
        };
        steps.try_extend(note.map(|note| (Step::Through, Child::Note(note))))?;
        Ok(Shape::Fork(if call.entries().is_empty() { Kind::Other } else { Kind::Mapping }, steps))
    }

    /// A storage among a call's arguments, or just inside one, as when they are passed on.
    fn raw_storage(&self, call: &Call) -> Option<Note> {
        let (graph, args) = (self.graph, self.graph.arena.items(call.args));
        let is_storage = |value: &Value| matches!(graph.meaning(*value), Meaning::Tensor(index) if graph.tensor(index).is_storage);
        if args.iter().any(is_storage) {
            return Some(Note::Storage(call.function));
        }
        let mut inner = args.iter().flat_map(|&arg| {
            let items = match graph.item(arg) {
                Some(Item::Tuple(items) | Item::List(items) | Item::Dict(items)) => items,
                _ => &[],
            };
            items.iter().take(INNER_ARGUMENTS)
        });
        let function = args.first().copied().filter(|first| matches!(first, Value::Global(_)));
        inner.any(is_storage).then(|| Note::Storage(function.unwrap_or(call.function)))
    }

    /// A tensor's own steps, and then its attributes.
    fn attributed(&mut self, tensor: Meaning, mut steps: Steps) -> Result<Shape> {
        if let Some(&state) = self.graph.attributes.get(&tensor) {
            for (step, child) in self.attributes(self.graph.item(state))?.unwrap_or_default() {
                if let Child::Meaning(meaning) = child {
                    steps.try_push((step, Child::Attribute(meaning)))?;
                }
            }
        }
        Ok(Shape::Fork(Kind::Other, steps))
    }

    #[inline]
    pub fn describe(&mut self, child: Child) -> Result<Shape> {
        let graph = self.graph;
        Ok(match child {
            Child::Partial(tensor) => Shape::Leaf(Leaf { tensor, partial: true }),
            Child::Note(note) => Shape::Note(note),
            Child::Unnamed(value) => self.describe_unnamed(value)?,
            Child::Attribute(meaning) => self.describe(Child::Meaning(meaning))?,
            Child::Meaning(meaning @ Meaning::Tensor(tensor))
                if graph.attributes.contains_key(&meaning) =>
            {
                self.attributed(meaning, vec![(Step::Through, Child::Bare(tensor))])?
            }
            Child::Meaning(Meaning::Tensor(tensor)) | Child::Bare(tensor) => {
                Shape::Leaf(Leaf { tensor, partial: false })
            }
            Child::Meaning(meaning @ Meaning::Sparse(index)) => {
                let step =
                    |&(name, part)| (Step::Label(name), Child::Meaning(Meaning::Tensor(part)));
                self.attributed(
                    meaning,
                    graph.sparse[index as usize].parts.iter().map(step).collect(),
                )?
            }
            Child::Constants(tuple) => Shape::Fork(
                Kind::Mapping,
                self.numbered(graph.arena.items(tuple), 0, Step::Constant)?,
            ),
            Child::Meaning(Meaning::Value(value)) => match graph.arena.get(value) {
                Item::Dict(entries) => Shape::Fork(Kind::Mapping, self.keyed(entries)?),
                Item::Tuple(items) | Item::List(items) => {
                    Shape::Fork(Kind::Other, self.numbered(items, 0, Step::Position)?)
                }
                Item::Call(call) => self.call(call)?,
                Item::Bytes(bytes) | Item::ByteArray(bytes) | Item::OldText(bytes)
                    if may_be_checkpoint(bytes) =>
                {
                    Shape::Note(Note::Bytes(value))
                }
                _ => Shape::Barren,
            },
        })
    }
}

fn local_part(graph: &Graph, mut attributes: Steps) -> Steps {
    attributes.retain(|(step, _)| step.is(graph, "_local_tensor"));
    for (_, child) in &mut attributes {
        if let Child::Meaning(Meaning::Tensor(tensor)) = *child {
            *child = Child::Partial(tensor);
        }
    }
    attributes
}

/// Whether the pickles made anything that could get a name or a note, and so needs the walk.
pub(super) fn may_have_leaves(graph: &Graph) -> bool {
    let is_long_bytes = |node: &Node| match node {
        Node::Bytes(span) | Node::ByteArray(span) | Node::OldText(span) => {
            span.len() >= SHORTEST_CHECKPOINT
        }
        _ => false,
    };
    let is_sharded = |index| SHARDED_TENSORS.contains(&&*graph.qualified(Value::Global(index)));
    !graph.tensors.is_empty()
        || graph.arena.nodes.iter().any(is_long_bytes)
        || (0..graph.arena.globals.len() as u32).any(is_sharded)
}

/// Whether bytes start as a pickle, an archive, compressed data or a safetensors file would.
fn may_be_checkpoint(bytes: &[u8]) -> bool {
    bytes.len() >= SHORTEST_CHECKPOINT
        && matches!(
            bytes,
            [0x80, 2..=5, ..]
                | [b'(' | b'}' | b']' | b'c', .., b'.']
                | [b'L', b'1', b'1', b'9', ..]
                | [b'P', b'K', 3, 4, ..]
                | [0x1F, 0x8B, ..]
                | [b'B', b'Z', b'h', ..]
                | [0xFD, b'7', b'z', ..]
                | [_, _, _, _, 0, 0, 0, 0, b'{', ..]
        )
}
