//! One depth-first pass (Tarjan's) that finds the values lying on cycles, and condenses the graph
//! to the branches that lead to a tensor, each with its totals.

use foldhash::HashMap;

use super::steps::{Child, Describer, Kind, Shape, Step, Steps};
use super::{Leaf, Note};
use crate::Result;
use crate::limits::Meter;
use crate::memory::{Growing, copied};
use crate::pickle::Value;
use crate::torch::{Graph, Meaning};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Leaf(Leaf),
    Note(Note),
    Branch(u32),
}

type Edges = Vec<(Step, Target)>;

/// What expanding a branch would take. The sums saturate.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// Notes have names too.
    pub names: u64,
    pub tensors: u64,
    pub steps: u64,
    pub text: u64,
    pub depth: u64,
}

struct Branch {
    kind: Kind,
    edges: Edges,
    tally: Tally,
}

pub(super) struct Branches<'a> {
    pub graph: &'a Graph,
    all: Vec<Branch>,
}

impl Branches<'_> {
    fn get(&self, target: Target) -> Option<&Branch> {
        if let Target::Branch(index) = target { self.all.get(index as usize) } else { None }
    }

    pub fn kind(&self, target: Target) -> Kind {
        self.get(target).map_or(Kind::Other, |branch| branch.kind)
    }

    pub fn edges(&self, target: Target) -> &[(Step, Target)] {
        self.get(target).map_or(&[], |branch| &branch.edges)
    }

    pub fn tally(&self, target: Target) -> Tally {
        let tensors = matches!(target, Target::Leaf(_)).into();
        self.get(target)
            .map_or(Tally { names: 1, tensors, ..Tally::default() }, |branch| branch.tally)
    }

    fn add(&mut self, kind: Kind, edges: Edges) -> Result<Option<Target>> {
        let mut tally = Tally::default();
        for &(step, target) in &edges {
            let (child, named) = (self.tally(target), u64::from(step != Step::Through));
            let text = child.names.saturating_mul(step.text(self.graph).len() as u64 + named);
            tally.names = tally.names.saturating_add(child.names);
            tally.tensors = tally.tensors.saturating_add(child.tensors);
            tally.steps = tally.steps.saturating_add(child.steps).saturating_add(1);
            tally.text = tally.text.saturating_add(child.text).saturating_add(text);
            tally.depth = tally.depth.max(child.depth + named);
        }
        if edges.is_empty() {
            return Ok(None);
        }
        // An automatic root enters only what holds a tensor.
        let kind = if tally.tensors > 0 { kind } else { Kind::Other };
        self.all.try_push(Branch { kind, edges, tally })?;
        Ok(Some(Target::Branch(self.all.len() as u32 - 1)))
    }
}

/// A value being walked.
struct Frame {
    order: u32,
    lowest: u32,
    cyclic: bool,
    /// It is within a tensor's attributes. Values there are walked apart from the rest, and modules
    /// not at all, so that an attribute that refers back makes no cycle and costs no other name.
    inside: bool,
    step: Step,
    kind: Kind,
    pending: std::vec::IntoIter<(Step, Child)>,
    /// What it leads to this time, and, once they differ, on any later path.
    first: Edges,
    later: Option<Edges>,
}

impl Frame {
    fn new(order: u32, inside: bool, step: Step, kind: Kind, steps: Steps) -> Self {
        let (pending, first) = (steps.into_iter(), Edges::new());
        Self {
            order,
            lowest: order,
            cyclic: false,
            inside,
            step,
            kind,
            pending,
            first,
            later: None,
        }
    }

    #[inline]
    fn add(&mut self, step: Step, first: Option<Target>, later: Option<Target>) -> Result<()> {
        if first != later && self.later.is_none() {
            self.later = Some(copied(&self.first)?);
        }
        self.first.try_extend(first.map(|target| (step, target)))?;
        if let Some(edges) = &mut self.later {
            edges.try_extend(later.map(|target| (step, target)))?;
        }
        Ok(())
    }
}

/// Where a value was reached. It is walked apart in each.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    Named,
    TensorAttribute,
    ModuleAttribute,
}

/// A value that has been reached.
#[derive(Clone, Copy)]
struct Visit {
    /// Whether it may still turn out to share a cycle with a value being walked.
    unsettled: bool,
    later: Option<Target>,
}

pub(super) fn condense<'a>(
    graph: &'a Graph,
    root: Value,
    constants: Value,
    meter: &mut Meter,
) -> Result<(Branches<'a>, Option<Target>)> {
    let mut describer = Describer { graph, meter };
    let mut branches = Branches { graph, all: Vec::new() };
    let saved = graph.meaning(root);
    let has_attributes =
        matches!(saved, Meaning::Tensor(_)) && graph.attributes.contains_key(&saved);
    let step = if has_attributes { Step::Label("tensor") } else { Step::Through };
    let mut tops = vec![(step, describer.child(root))];
    let has_constants = !graph.arena.items(constants).is_empty();
    tops.extend(has_constants.then_some((Step::Label("CONSTANTS"), Child::Constants(constants))));

    let mut frame = Frame::new(u32::MAX, false, Step::Through, Kind::Other, tops);
    let (mut path, mut component) = (Vec::new(), Vec::new());
    let (mut orders, mut visits) =
        (HashMap::<(Meaning, Scope), u32>::default(), Vec::<Visit>::new());
    loop {
        while let Some((step, child)) = frame.pending.next() {
            let inside = frame.inside || matches!(child, Child::Attribute(_));
            let value = match child {
                Child::Meaning(Meaning::Tensor(_)) if graph.attributes.is_empty() => None,
                Child::Meaning(meaning) | Child::Attribute(meaning) => {
                    Some((meaning, if inside { Scope::TensorAttribute } else { Scope::Named }))
                }
                Child::Unnamed(value) => Some((Meaning::Value(value), Scope::ModuleAttribute)),
                _ => None,
            };
            if let Some(&order) = value.and_then(|value| orders.get(&value)) {
                match visits[order as usize] {
                    Visit { unsettled: true, .. } => {
                        (frame.cyclic, frame.lowest) = (true, frame.lowest.min(order))
                    }
                    Visit { later, .. } => frame.add(step, later, later)?,
                }
                continue;
            }
            match describer.describe(child)? {
                Shape::Barren => {}
                Shape::Leaf(leaf) => {
                    frame.add(step, Some(Target::Leaf(leaf)), Some(Target::Leaf(leaf)))?
                }
                Shape::Note(note) => {
                    frame.add(step, Some(Target::Note(note)), Some(Target::Note(note)))?
                }
                Shape::Fork(kind, steps) => {
                    let order = visits.len() as u32;
                    let steps = if inside && kind == Kind::Module { Steps::new() } else { steps };
                    orders.try_extend(value.map(|value| (value, order)))?;
                    visits.try_push(Visit { unsettled: true, later: None })?;
                    component.try_push(order)?;
                    path.try_push(std::mem::replace(
                        &mut frame,
                        Frame::new(order, inside, step, kind, steps),
                    ))?;
                }
            }
        }

        let Some(parent) = path.pop() else {
            let only = frame.first.first().map(|edge| edge.1);
            let top = if has_constants || has_attributes {
                branches.add(Kind::Other, frame.first)?
            } else {
                only
            };
            return Ok((branches, top));
        };
        let done = std::mem::replace(&mut frame, parent);
        let is_head = done.lowest == done.order;
        let cyclic = done.cyclic || !is_head || component.last() != Some(&done.order);
        while let Some(member) = component.pop_if(|top| is_head && *top >= done.order) {
            visits[member as usize].unsettled = false;
        }
        frame.lowest = frame.lowest.min(done.lowest);
        let first = branches.add(done.kind, done.first)?;
        let later = match done.later {
            _ if cyclic => None,
            Some(edges) => branches.add(done.kind, edges)?,
            None => first,
        };
        visits[done.order as usize].later = later;
        frame.add(done.step, first, later)?;
        describer.meter.hold(0)?;
    }
}
