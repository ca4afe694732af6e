//! Containers: each reduces to records, some of which hold pickles.

mod archive;
mod legacy;
mod tar;
mod zip;

pub(crate) use archive::Archive;
pub(crate) use legacy::parse_stream;
pub(crate) use tar::is_header as is_tar_header;
