//! What can go wrong, and the helpers that word it.

use std::collections::TryReserveError;

const LONGEST_QUOTE: usize = 200;

macro_rules! corrupt {
    ($($text:tt)*) => { $crate::Error::Corrupt(format!($($text)*)) };
}

macro_rules! unsupported {
    ($($text:tt)*) => { $crate::Error::Unsupported(format!($($text)*)) };
}

pub(crate) use {corrupt, unsupported};

/// The result of anything that reads a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint, or a tensor in it, could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The source is something else.
    #[error("{0}")]
    NotACheckpoint(String),
    /// The checkpoint is damaged, cut short or ambiguous.
    #[error("{0}")]
    Corrupt(String),
    /// The checkpoint may be sound, but uses something that this crate cannot handle.
    #[error("{0}")]
    Unsupported(String),
    /// The work would pass the named field of [`Limits`](crate::Limits).
    #[error("{what} would exceed {field} ({limit})")]
    Limit {
        /// The field to raise.
        field: &'static str,
        /// Its value.
        limit: u64,
        /// What was being counted.
        what: &'static str,
    },
    /// The source failed, or memory ran out.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    /// Whether this concerns one tensor or record, and need not stop the others.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Corrupt(_) | Self::Unsupported(_))
    }

    pub(crate) fn cut_short(offset: u64) -> Self {
        corrupt!("the file is truncated: it ends before byte {offset}; download or copy it again")
    }

    #[cold]
    pub(crate) fn out_of_memory() -> Self {
        Self::Io(std::io::ErrorKind::OutOfMemory.into())
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::out_of_memory()
    }
}

/// The error for a pickle that does not have the form that torch gives it.
#[cold]
pub(crate) fn malformed(expected: &str) -> Error {
    corrupt!("its pickle is malformed: expected {expected}")
}

#[inline]
pub(crate) fn expect(condition: bool, expected: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(malformed(expected)) }
}

/// Text from a file, made fit for a message: quoted, escaped and of bounded length.
pub(crate) fn quote(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    let shown = String::from_utf8_lossy(&text[..text.len().min(LONGEST_QUOTE)]);
    let more = if text.len() > LONGEST_QUOTE { "..." } else { "" };
    format!("'{}'{more}", shown.escape_debug())
}
