//! Bounds on what a file can make the reader do.

use crate::{Error, Result};

/// Bounds that no real checkpoint meets and that keep a hostile one cheap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// What one call may produce. `None` is 1 GiB plus 32 times the source's size.
    pub max_bytes: Option<u64>,
    /// Pickle opcodes run, and steps of the naming walk.
    pub max_objects: u64,
    /// Names, counted before they are built.
    pub max_tensors: u64,
    /// Steps in a name.
    pub max_depth: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_bytes: None, max_objects: 50_000_000, max_tensors: 10_000_000, max_depth: 1000 }
    }
}

impl Limits {
    pub(crate) fn parsing(&self, source_size: u64) -> Parsing {
        let default = source_size.saturating_mul(32).saturating_add(1 << 30);
        Parsing {
            max_bytes: self.max_bytes.unwrap_or(default),
            max_objects: self.max_objects,
            max_tensors: self.max_tensors,
            max_depth: self.max_depth,
            roots: Vec::new(),
        }
    }
}

/// The limits on one parse, and the keys that an automatic root may enter.
#[derive(Clone, Debug)]
pub(crate) struct Parsing {
    pub max_bytes: u64,
    pub max_objects: u64,
    pub max_tensors: u64,
    pub max_depth: u64,
    pub roots: Vec<String>,
}

/// A running total that may not pass one of the limits.
pub(crate) struct Budget {
    left: u64,
    limit: u64,
    field: &'static str,
    what: &'static str,
}

impl Budget {
    pub fn new(field: &'static str, limit: u64, what: &'static str) -> Self {
        Self { left: limit, limit, field, what }
    }

    #[inline]
    pub fn spend(&mut self, amount: u64) -> Result<()> {
        let Some(left) = self.left.checked_sub(amount) else {
            return Err(Error::Limit { field: self.field, limit: self.limit, what: self.what });
        };
        self.left = left;
        Ok(())
    }
}
