//! The steps that lead from each kind of value to the tensors within it.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt, HashSet};

use super::Leaf;
use super::keys::{self, Key};
use crate::Result;
use crate::limits::Budget;
use crate::pickle::{Call, Item, Value};
use crate::torch::{Graph, Meaning};

const SCRIPT_OBJECT: &str = "torch.ScriptObject";
const COMPILED_MODULE: &str = "torch._dynamo.eval_frame.OptimizedModule";
const DTENSORS: [&str; 4] = [
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
    "torch.distributed._tensor.DTensor",
    "torch.distributed._tensor.api.DTensor",
];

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
}

pub(super) type Steps = Vec<(Step, Child)>;

pub(super) enum Shape {
    Leaf(Leaf),
    Fork(Kind, Steps),
    Barren,
}

pub(super) struct Describer<'a> {
    pub graph: &'a Graph,
    pub budget: &'a mut Budget,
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
        let mut steps = Steps::with_capacity(entries.len() / 2);
        let mut places = HashMap::with_capacity(entries.len() / 2);
        for pair in entries.chunks_exact(2) {
            let (key, child) = (self.graph.item(pair[0]).and_then(Key::of), self.child(pair[1]));
            let length =
                if let Some(Key::Text(bytes) | Key::Bytes(bytes)) = key { bytes.len() } else { 0 };
            self.budget.spend(1 + length as u64 / 64)?;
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
        self.budget.spend(items.len() as u64)?;
        Ok((first as u32..).zip(items).map(|(at, &item)| (step(at), self.child(item))).collect())
    }

    /// A state that is a dict, or a dict and slots.
    fn attributes(&mut self, state: Option<Item>) -> Result<Option<Steps>> {
        let (own, slots) = match state {
            Some(Item::Dict(own)) => (own, &[][..]),
            Some(Item::Tuple(&[own, slots])) => {
                match (self.graph.item(own), self.graph.item(slots)) {
                    (Some(Item::Dict(own)), Some(Item::Dict(slots))) => (own, slots),
                    (Some(Item::None), Some(Item::Dict(slots))) => (&[][..], slots),
                    _ => return Ok(None),
                }
            }
            _ => return Ok(None),
        };
        let mut steps = self.keyed(own)?;
        steps.extend(self.keyed(slots)?);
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
                items.iter().flat_map(|&name| [name, Value::None]).collect()
            }
            _ => Vec::new(),
        };
        let skipped: HashSet<_> =
            self.keyed(&transient)?.iter().map(|(step, _)| step.text(graph)).collect();
        let mut steps = self.keyed(parameters)?;
        steps.extend(
            self.keyed(buffers)?
                .into_iter()
                .filter(|(step, _)| !skipped.contains(&step.text(graph))),
        );
        steps.extend(attributes.iter().filter(|&&(_, child)| match self.item(child) {
            Some(Item::Call(call)) => graph.qualified(call.function) == SCRIPT_OBJECT,
            _ => false,
        }));
        steps.extend(self.keyed(children)?);
        Ok(Some(steps))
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
        steps.extend(self.numbered(call.items(), args.len(), Step::Position)?);
        steps.extend(self.keyed(call.entries())?);
        steps.extend(last);
        Ok(Shape::Fork(if call.entries().is_empty() { Kind::Other } else { Kind::Mapping }, steps))
    }

    #[inline]
    pub fn describe(&mut self, child: Child) -> Result<Shape> {
        let graph = self.graph;
        Ok(match child {
            Child::Partial(tensor) => Shape::Leaf(Leaf { tensor, partial: true }),
            Child::Meaning(Meaning::Tensor(tensor)) => Shape::Leaf(Leaf { tensor, partial: false }),
            Child::Meaning(Meaning::Sparse(index)) => {
                let step =
                    |&(name, part)| (Step::Label(name), Child::Meaning(Meaning::Tensor(part)));
                Shape::Fork(
                    Kind::Other,
                    graph.sparse[index as usize].parts.iter().map(step).collect(),
                )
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
