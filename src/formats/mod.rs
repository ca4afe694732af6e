//! The formats: which records hold torch's pickles and storages, and safetensors' header.

mod archive;
mod legacy;
pub(crate) mod safetensors;

pub(crate) use archive::{parse_package, parse_tar, parse_zip, roots};
pub(crate) use legacy::parse_stream;
