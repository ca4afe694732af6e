//! The pickle machine. It knows opcodes and nothing of torch, and has no way to import or call.

mod arena;
mod cursor;
mod literals;
mod machine;

pub(crate) use arena::{Arena, Call, Item, Node, Value};
pub(crate) use cursor::Cursor;
pub(crate) use literals::code_points;
pub(crate) use machine::load;
