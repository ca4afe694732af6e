//! Reads PyTorch checkpoints without torch and without running anything in them.
//!
//! ```
//! use pthrs::{Checkpoint, DType, Limits};
//!
//! let file = std::fs::File::open("tests/fixtures/model.pth")?;
//! let checkpoint = Checkpoint::from_file(file, &Limits::default())?;
//! assert_eq!(checkpoint.shape("embed.weight"), Some(&[64, 16][..]));
//! let bytes = checkpoint.read("embed.weight", DType::Float32)?;
//! assert_eq!(bytes.len(), 64 * 16 * 4);
//! # Ok::<(), pthrs::Error>(())
//! ```
//!
//! Bytes pass through these stages, a module to each:
//!
//! ```text
//! source → container → formats → pickle → torch → names → table → read → convert
//! ```

// Without the binding, what only the Python package asks for goes unused.
#![cfg_attr(not(feature = "python"), allow(dead_code, unused_imports))]

mod checkpoint;
mod container;
mod convert;
mod dtype;
mod error;
mod formats;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod limits;
mod memory;
mod names;
#[cfg(target_os = "linux")]
mod page_cache;
mod pickle;
#[cfg(feature = "python")]
mod python;
mod read;
mod record;
mod source;
mod table;
mod tensor;
mod torch;

pub use checkpoint::Checkpoint;
pub use dtype::DType;
pub use error::{Error, Result};
pub use limits::Limits;
