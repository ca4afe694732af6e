//! torch's formats: which records hold the pickles, and where those find their storages.

mod archive;
mod legacy;

pub(crate) use archive::{parse_package, parse_tar, parse_zip, roots};
pub(crate) use legacy::parse_stream;
