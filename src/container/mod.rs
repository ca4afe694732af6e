//! Containers: each reduces to named records, and knows nothing of what they hold.

mod archive;
mod tar;
mod zip;

pub(crate) use archive::{Archive, fold};
pub(crate) use tar::is_header as is_tar_header;
