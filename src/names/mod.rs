//! Dotted names for the tensors of a graph, counted before they are built.

mod keys;
mod steps;
mod walk;

use std::ops::Range;

use foldhash::{HashMap, HashSet, HashSetExt};

use crate::Result;
use crate::limits::{Budget, Parsing};
use crate::pickle::Value;
use crate::torch::Graph;
use steps::{Kind, Step};
use walk::{Branches, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Leaf {
    pub tensor: u32,
    /// It is one rank's part of a DTensor.
    pub partial: bool,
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
    /// The keys that an automatic root entered, and the others that it could have.
    pub root: Vec<String>,
    pub rivals: Vec<String>,
}

impl Names {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.rows.iter().map(|row| &self.text[row.name.clone()])
    }

    fn push(&mut self, name: &[u8], leaf: Leaf) {
        self.text.extend_from_slice(name);
        self.rows.push(Row { name: self.text.len() - name.len()..self.text.len(), leaf });
    }

    fn enter_root(&mut self, branches: &Branches, mut target: Target, keys: &[String]) -> Target {
        while branches.kind(target) == Kind::Mapping {
            let mut found = keys.iter().filter_map(|key| {
                let mut edges = branches.edges(target).iter();
                let edge = edges.find(|edge| {
                    branches.kind(edge.1) != Kind::Other && edge.0.is(branches.graph, key)
                })?;
                Some((key, edge.1))
            });
            let Some((key, child)) = found.next() else { break };
            let path =
                |key: &String| [&self.root[..], std::slice::from_ref(key)].concat().join(".");
            self.rivals.extend(found.map(|(key, _)| path(key)));
            self.root.push(key.clone());
            target = child;
        }
        target
    }

    fn expand(&mut self, branches: &Branches, target: Target) {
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
                path.extend_from_slice(&step.text(branches.graph));
                path.push(b'.');
            }
            match target {
                Target::Leaf(leaf) => self.push(path.strip_suffix(b".").unwrap_or(b"tensor"), leaf),
                Target::Branch(_) => pending.push((path.len(), branches.edges(target).iter())),
            }
        }
    }

    /// Make names unique: the same tensor appears once, and another gets `#2`, `#3`, …
    fn settle(&mut self) {
        let mut distinct = HashSet::with_capacity(self.rows.len());
        if self.iter().all(|name| distinct.insert(name)) {
            return;
        }
        let mut settled = Self::default();
        let mut owners: HashMap<Vec<u8>, u32> = HashMap::default();
        let (mut numbers, mut renamed) = (HashMap::<_, u64>::default(), HashSet::default());
        for (name, &Row { leaf, .. }) in self.iter().zip(&self.rows) {
            let mut free = name.to_vec();
            if let Some(&owner) = owners.get(name) {
                if owner == leaf.tensor || !renamed.insert((name, leaf.tensor)) {
                    continue;
                }
                let number = numbers.entry(name).or_insert(1);
                while owners.contains_key(&free) {
                    *number += 1;
                    free = [name, format!("#{number}").as_bytes()].concat();
                }
            }
            settled.push(&free, leaf);
            owners.insert(free, leaf.tensor);
        }
        (self.text, self.rows) = (settled.text, settled.rows);
    }
}

/// Name every tensor. A value on a cycle is walked once, any other under every path to it.
pub(crate) fn name_tensors(
    graph: &Graph,
    root: Value,
    constants: Value,
    parsing: &Parsing,
    budget: &mut Budget,
) -> Result<Names> {
    let mut names = Names::default();
    let (branches, Some(target)) = walk::condense(graph, root, constants, budget)? else {
        return Ok(names);
    };
    let check = |field, limit, what, amount| Budget::new(field, limit, what).spend(amount);
    // The keys that an automatic root enters are steps too, so they count towards the depth.
    let depth = branches.tally(target).depth;
    check("max_depth", parsing.max_depth, "the steps in a tensor's name", depth)?;
    let target = names.enter_root(&branches, target, &parsing.roots);
    let tally = branches.tally(target);
    check("max_tensors", parsing.max_tensors, "the number of tensor names", tally.names)?;
    check("max_objects", parsing.max_objects, "the steps taken to name the tensors", tally.steps)?;
    check("max_bytes", parsing.max_bytes, "the text of the tensors' names", tally.text)?;
    names.rows.try_reserve(tally.names.try_into().unwrap_or(usize::MAX))?;
    names.text.try_reserve(tally.text.try_into().unwrap_or(usize::MAX))?;
    names.expand(&branches, target);
    names.settle();
    Ok(names)
}
