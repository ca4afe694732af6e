//! Allocating in ways that can fail. Rust's usual ones abort the process.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Error, Result};

/// The largest allocation that the binding's reserve stands in for.
pub(crate) const SMALL: usize = 16 << 10;

/// Rises whenever the system has refused a small allocation, and the reserve has served it.
pub(crate) static RESCUES: AtomicUsize = AtomicUsize::new(0);

/// Notices that the system has refused memory, before the reserve is used up too.
#[derive(Clone, Copy)]
pub(crate) struct Watch(usize);

impl Watch {
    pub fn new() -> Self {
        Self(RESCUES.load(Relaxed))
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if RESCUES.load(Relaxed) == self.0 { Ok(()) } else { Err(Error::out_of_memory()) }
    }
}

/// Fail unless this much could be had now, for code that has no way to fail.
pub(crate) fn probe(bytes: u64) -> Result<()> {
    let mut room = Vec::<u8>::new();
    room.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX))?;
    std::hint::black_box(&mut room);
    Ok(())
}

pub(crate) trait Growing<T> {
    fn try_push(&mut self, item: T) -> Result<()>;

    #[inline]
    fn try_extend(&mut self, items: impl IntoIterator<Item = T>) -> Result<()> {
        items.into_iter().try_for_each(|item| self.try_push(item))
    }
}

impl<T> Growing<T> for Vec<T> {
    #[inline(always)]
    fn try_push(&mut self, item: T) -> Result<()> {
        if self.len() == self.capacity() {
            self.try_reserve(1)?;
        }
        self.push(item);
        Ok(())
    }
}

impl<K: Eq + Hash, V, S: BuildHasher> Growing<(K, V)> for HashMap<K, V, S> {
    #[inline]
    fn try_push(&mut self, (key, value): (K, V)) -> Result<()> {
        self.try_reserve(1)?;
        self.insert(key, value);
        Ok(())
    }
}

/// As `extend_from_slice`.
#[inline(always)]
pub(crate) fn append<T: Copy>(list: &mut Vec<T>, items: &[T]) -> Result<()> {
    list.try_reserve(items.len())?;
    list.extend_from_slice(items);
    Ok(())
}

/// As `to_vec`.
pub(crate) fn copied<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    let mut list = Vec::new();
    append(&mut list, items).map(|()| list)
}

/// As `collect`.
pub(crate) fn collected<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(items.size_hint().0)?;
    list.try_extend(items).map(|()| list)
}

/// As `vec![value; length]`.
pub(crate) fn filled<T: Clone>(length: usize, value: T) -> Result<Vec<T>> {
    collected(std::iter::repeat_n(value, length))
}
