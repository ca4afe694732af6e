//! Bounds on what a file can make the reader do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::memory::{SMALL, Watch, probe};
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
    /// What parsing and naming may hold, by a fixed count. `None` is 96 MiB plus 512 times the
    /// source's size.
    pub max_memory: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_bytes: None,
            max_objects: 50_000_000,
            max_tensors: 10_000_000,
            max_depth: 1000,
            max_memory: None,
        }
    }
}

impl Limits {
    pub(crate) fn parsing(&self, source_size: u64) -> Parsing {
        let default = source_size.saturating_mul(32).saturating_add(1 << 30);
        let max_memory =
            self.max_memory.unwrap_or(source_size.saturating_mul(512).saturating_add(96 << 20));
        Parsing {
            max_bytes: self.max_bytes.unwrap_or(default),
            max_objects: self.max_objects,
            max_tensors: self.max_tensors,
            max_depth: self.max_depth,
            roots: Vec::new(),
            max_memory,
            memory_left: Arc::new(max_memory.into()),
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
    pub max_memory: u64,
    /// What earlier parses have left of that. Each takes its share, even if it fails.
    pub memory_left: Arc<AtomicU64>,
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
            self.left = 0;
            return Err(Error::Limit { field: self.field, limit: self.limit, what: self.what });
        };
        self.left = left;
        Ok(())
    }
}

/// What counts towards `max_memory`, in bytes. `pthrs._base.limits.Cost` has the same figures.
pub(crate) mod cost {
    pub const OPCODE: u64 = 32;
    pub const SCALAR: u64 = 64;
    pub const CONTAINER: u64 = 384;
    pub const CALL: u64 = 1024;
    /// For each byte of a long integer or of a line, which is copied as it is decoded.
    pub const DECODED_BYTE: u64 = 4;
    pub const STEP: u64 = 64;
    pub const NAME: u64 = 512;
    pub const NOTE: u64 = 2048;
    /// For each call and each name, times the most axes that a tensor has.
    pub const AXIS: u64 = 48;
    /// For each byte of a ZIP's directory, or of a TAR's headers.
    pub const DIRECTORY_BYTE: u64 = 16;
}

/// An arena's handles are 32 bits wide. Below this many steps, none overflows.
const MOST_STEPS: u64 = 1 << 29;

/// All that one parse counts.
pub(crate) struct Meter {
    pub opcodes: Budget,
    steps: Budget,
    memory: Budget,
    memory_left: Arc<AtomicU64>,
    watch: Watch,
    /// The most axes met so far.
    pub axes: u64,
}

impl Meter {
    pub fn new(parsing: &Parsing) -> Self {
        let limit = parsing.max_objects.min(MOST_STEPS);
        let memory = Budget::new("max_memory", parsing.max_memory, "the memory for its structure");
        Self {
            opcodes: Budget::new("max_objects", limit, "the pickle's opcodes"),
            steps: Budget::new("max_objects", limit, "the steps through the pickle"),
            memory: Budget { left: parsing.memory_left.load(Relaxed), ..memory },
            memory_left: parsing.memory_left.clone(),
            watch: Watch::new(),
            axes: 0,
        }
    }

    /// Count memory that is about to be taken. Fails too if the system has none.
    #[inline(always)]
    pub fn hold(&mut self, bytes: u64) -> Result<()> {
        self.memory.spend(bytes)?;
        self.watch.check()
    }

    /// As `hold`, for memory that will be taken in ways that cannot fail.
    #[inline(always)]
    pub fn ensure(&mut self, bytes: u64) -> Result<()> {
        self.hold(bytes)?;
        if bytes > SMALL as u64 { probe(2 * bytes) } else { Ok(()) }
    }

    /// Count values that are about to be copied or walked.
    #[inline]
    pub fn steps(&mut self, count: u64) -> Result<()> {
        self.steps.spend(count)?;
        self.ensure(count * cost::STEP)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.memory_left.store(self.memory.left, Relaxed);
    }
}
