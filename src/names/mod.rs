//! Dotted names for the tensors of a graph, counted before they are built.

mod keys;
mod root;
mod steps;
mod walk;

use std::ops::Range;

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::Result;
use crate::limits::{Budget, Meter, Parsing, cost};
use crate::memory::{Growing, append, copied};
use crate::pickle::Value;
use crate::torch::Graph;
use steps::Step;
use walk::{Branches, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Leaf {
    pub tensor: u32,
    /// It is one rank's part of a DTensor.
    pub partial: bool,
}

/// Something that the names alone would pass over in silence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Note {
    /// A storage is given to this unknown function.
    Storage(Value),
    /// These bytes may hold a checkpoint.
    Bytes(Value),
    /// One rank's part of a ShardedTensor.
    Part,
    /// A parameter or buffer of a module has tensors among its attributes.
    Attributes,
}

pub(crate) struct Row {
    name: Range<usize>,
    pub leaf: Leaf,
}

/// Unique names, in saved order: UTF-8, in which lone surrogates are allowed.
#[derive(Default)]
pub(crate) struct Names {
    text: Vec<u8>,
    pub rows: Vec<Row>,
    pub notes: Vec<(Vec<u8>, Note)>,
    /// The keys that an automatic root entered, and the others that it could have.
    pub root: Vec<String>,
    pub rivals: Vec<String>,
}

impl Names {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.rows.iter().map(|row| &self.text[row.name.clone()])
    }

    fn push(&mut self, name: &[u8], leaf: Leaf) -> Result<()> {
        append(&mut self.text, name)?;
        self.rows.try_push(Row { name: self.text.len() - name.len()..self.text.len(), leaf })
    }

    fn expand(&mut self, branches: &Branches, target: Target, meter: &mut Meter) -> Result<()> {
        // Each step is followed by a dot, so that the path is empty only when there is no step.
        let (mut path, top) = (Vec::new(), [(Step::Through, target)]);
        let mut pending = vec![(0, top.iter())];
        while let Some((length, edges)) = pending.last_mut() {
            path.truncate(*length);
            let Some(&(step, target)) = edges.next() else {
                pending.pop();
                continue;
            };
            if step != Step::Through {
                append(&mut path, &step.text(branches.graph))?;
                path.try_push(b'.')?;
            }
            let name = path.strip_suffix(b".");
            match target {
                Target::Leaf(leaf) => self.push(name.unwrap_or(b"tensor"), leaf)?,
                Target::Note(note) => {
                    meter.hold(0)?;
                    self.notes.try_push((copied(name.unwrap_or_default())?, note))?
                }
                Target::Branch(_) => {
                    pending.try_push((path.len(), branches.edges(target).iter()))?
                }
            }
        }
        Ok(())
    }

    /// Make names unique: the same tensor appears once, and another gets `#2`, `#3`, …
    fn settle(&mut self, meter: &mut Meter) -> Result<()> {
        let mut distinct = HashSet::new();
        distinct.try_reserve(self.rows.len())?;
        if self.iter().all(|name| distinct.insert(name)) {
            return Ok(());
        }
        let mut settled = Self::default();
        let mut owners: HashMap<Vec<u8>, u32> = HashMap::default();
        let (mut numbers, mut renamed) = (HashMap::<_, u64>::default(), HashSet::default());
        for (name, &Row { leaf, .. }) in self.iter().zip(&self.rows) {
            meter.hold(0)?;
            renamed.try_reserve(1)?;
            numbers.try_reserve(1)?;
            let mut free = copied(name)?;
            if let Some(&owner) = owners.get(name) {
                if owner == leaf.tensor || !renamed.insert((name, leaf.tensor)) {
                    continue;
                }
                let number = numbers.entry(name).or_insert(1);
                while owners.contains_key(&free) {
                    *number += 1;
                    free.truncate(name.len());
                    append(&mut free, format!("#{number}").as_bytes())?;
                }
            }
            settled.push(&free, leaf)?;
            owners.try_push((free, leaf.tensor))?;
        }
        (self.text, self.rows) = (settled.text, settled.rows);
        Ok(())
    }
}

/// Name every tensor. A value on a cycle is walked once, any other under every path to it.
pub(crate) fn name_tensors(
    graph: &Graph,
    root: Value,
    constants: Value,
    parsing: &Parsing,
    meter: &mut Meter,
) -> Result<Names> {
    let mut names = Names::default();
    if !steps::may_have_leaves(graph) {
        return Ok(names);
    }
    let (branches, Some(target)) = walk::condense(graph, root, constants, meter)? else {
        return Ok(names);
    };
    let check = |field, limit, what, amount| Budget::new(field, limit, what).spend(amount);
    // The keys that an automatic root enters are steps too, so they count towards the depth.
    let depth = branches.tally(target).depth;
    check("max_depth", parsing.max_depth, "the steps in a tensor's name", depth)?;
    let root::Choice { target, path, rivals } = root::choose(&branches, target, &parsing.roots)?;
    names.root = path;
    names.rivals = rivals;
    let tally = branches.tally(target);
    check("max_tensors", parsing.max_tensors, "the number of tensor names", tally.tensors)?;
    check("max_objects", parsing.max_objects, "the steps taken to name the tensors", tally.steps)?;
    check("max_bytes", parsing.max_bytes, "the text of the tensors' names", tally.text)?;
    meter.hold(tally.names.saturating_mul(cost::NAME + meter.axes * cost::AXIS))?;
    meter.hold((tally.names - tally.tensors).saturating_mul(cost::NOTE))?;
    meter.hold(tally.text.saturating_mul(cost::DECODED_BYTE))?;
    names.rows.try_reserve(tally.tensors.try_into().unwrap_or(usize::MAX))?;
    names.text.try_reserve(tally.text.try_into().unwrap_or(usize::MAX))?;
    names.expand(&branches, target, meter)?;
    names.settle(meter)?;
    Ok(names)
}
