//! The automatic root: the way through a checkpoint's mappings to its model.

use foldhash::HashSet;

use super::steps::{Kind, Step};
use super::walk::{Branches, Target};
use crate::Result;

/// It looks under this many lone wrappers, and reports this many rivals.
const MOST_WRAPPERS: usize = 4;
const MOST_RIVALS: usize = 32;
/// A longer key is no usual name for a wrapper or an averaged model.
const LONGEST_USUAL_KEY: usize = 100;
const AVERAGED_WORDS: [&str; 6] = ["ema", "swa", "averaged", "shadow", "model_avg", "avg_model"];

pub(super) struct Choice {
    pub target: Target,
    /// The keys that lead there.
    pub path: Vec<String>,
    /// The paths that it could have entered instead, and those of averaged copies.
    pub rivals: Vec<String>,
}

/// Enter the first of `keys` that could be a model, for as long as there is one.
pub(super) fn choose(branches: &Branches, top: Target, keys: &[String]) -> Result<Choice> {
    let (mut path, mut target) = under_wrappers(branches, top, keys).unwrap_or((Vec::new(), top));
    let wrappers = path.len();
    let mut rivals = Vec::new();
    loop {
        let found = models_in(branches, target, keys);
        let Some(&(chosen, model)) = found.first() else {
            return Ok(Choice { target, path, rivals });
        };
        let mut passed: Vec<String> = found[1..].iter().map(|&(key, _)| key.clone()).collect();
        passed.extend(averaged_copies(branches, target, &found, path.len() == wrappers)?);
        passed.truncate(MOST_RIVALS - rivals.len());
        rivals.extend(passed.into_iter().map(|key| [&path[..], &[key]].concat().join(".")));
        path.push(chosen.clone());
        target = model;
    }
}

/// A mapping's children under these keys, in their order, that could be a model.
fn models_in<'a>(
    branches: &Branches,
    mapping: Target,
    keys: &'a [String],
) -> Vec<(&'a String, Target)> {
    if branches.kind(mapping) != Kind::Mapping {
        return Vec::new();
    }
    let model_under = |key: &'a String| {
        let mut edges = branches.edges(mapping).iter();
        let found = edges.find(|&&(step, child)| {
            branches.kind(child) != Kind::Other && step.is(branches.graph, key)
        });
        found.map(|&(_, child)| (key, child))
    };
    keys.iter().filter_map(model_under).collect()
}

/// The keys of the lone wrappers around a mapping that has a model, and that mapping.
///
/// A lone wrapper, such as `app`, is the only key of its mapping that holds any tensor.
fn under_wrappers(
    branches: &Branches,
    mut target: Target,
    keys: &[String],
) -> Option<(Vec<String>, Target)> {
    let mut wrappers = Vec::new();
    while models_in(branches, target, keys).is_empty() {
        if branches.kind(target) != Kind::Mapping || wrappers.len() == MOST_WRAPPERS {
            return None;
        }
        let edges = branches.edges(target).iter();
        let mut holders = edges.filter(|&&(_, child)| branches.tally(child).tensors > 0);
        let (Some(&(step, child)), None) = (holders.next(), holders.next()) else { return None };
        wrappers.push(usual_key(branches, step)?);
        target = child;
    }
    Some((wrappers, target))
}

/// A mapping's keys that name an averaged copy of the model, up to as many as can be reported.
///
/// With `deeper`, the keys of the mappings in it count too, as those of `callbacks` do.
fn averaged_copies(
    branches: &Branches,
    mapping: Target,
    besides: &[(&String, Target)],
    deeper: bool,
) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    let mut searched = HashSet::default();
    for (key, child) in containers_in(branches, mapping) {
        if paths.len() >= MOST_RIVALS || besides.iter().any(|&(model, _)| *model == key) {
            continue;
        }
        searched.try_reserve(1)?;
        if is_averaged(&key) {
            paths.push(key);
        } else if let (true, Kind::Mapping, Target::Branch(index)) =
            (deeper, branches.kind(child), child)
            && searched.insert(index)
        {
            let inner = containers_in(branches, child).filter(|(inner, _)| is_averaged(inner));
            paths.extend(inner.take(MOST_RIVALS).map(|(inner, _)| format!("{key}.{inner}")));
        }
    }
    Ok(paths)
}

/// The children that hold tensors, with their keys, if those are usual.
fn containers_in(branches: &Branches, parent: Target) -> impl Iterator<Item = (String, Target)> {
    branches.edges(parent).iter().filter_map(move |&(step, child)| {
        let holds_tensors = matches!(child, Target::Branch(_)) && branches.tally(child).tensors > 0;
        holds_tensors.then(|| usual_key(branches, step))?.map(|key| (key, child))
    })
}

fn usual_key(branches: &Branches, step: Step) -> Option<String> {
    let text = step.text(branches.graph);
    let is_usual = step != Step::Through && text.len() <= LONGEST_USUAL_KEY && text.is_ascii();
    is_usual.then(|| String::from_utf8_lossy(&text).into_owned())
}

/// Whether a key has one of the words for an averaged model, set off by punctuation or camel case.
fn is_averaged(key: &str) -> bool {
    let bytes = key.as_bytes();
    let starts_word = |at: usize| {
        at == 0
            || !bytes[at - 1].is_ascii_alphabetic()
            || (bytes[at - 1].is_ascii_lowercase() && bytes[at].is_ascii_uppercase())
    };
    let has_word_at = |at: usize, word: &str| {
        let end = at + word.len();
        bytes.get(at..end).is_some_and(|found| found.eq_ignore_ascii_case(word.as_bytes()))
            && !bytes.get(end).is_some_and(u8::is_ascii_lowercase)
    };
    let mut starts = (0..bytes.len()).filter(|&at| starts_word(at));
    starts.any(|at| AVERAGED_WORDS.iter().any(|word| has_word_at(at, word)))
}
