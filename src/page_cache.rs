//! Asking Linux what it has cached of a file, and reading around that cache.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use libc::c_long;

/// Whether reading this byte would wait for the disk. A file system that cannot tell says no.
///
/// `mincore` and `cachestat` answer only to those who may write the file.
pub(crate) fn lacks(file: &File, offset: u64) -> bool {
    let mut byte = 0_u8;
    let buffer = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let (file, flags) = (file.as_raw_fd() as c_long, libc::RWF_NOWAIT as c_long);
    let (low, high) = (offset as c_long, (offset >> 32) as c_long);
    // SAFETY: it writes at most the one byte. Older C libraries have no function for this call.
    let outcome = unsafe {
        libc::syscall(libc::SYS_preadv2, file, &raw const buffer, 1 as c_long, low, high, flags)
    };
    outcome < 0 && Error::last_os_error().kind() == ErrorKind::WouldBlock
}

/// The same file, opened for direct reads. The flag on the first would affect its other users.
pub(crate) fn bypass(file: &File) -> std::io::Result<File> {
    let link = format!("/proc/self/fd/{}", file.as_raw_fd());
    let other = File::options().read(true).custom_flags(libc::O_DIRECT).open(link)?;
    let identity = |file: &File| file.metadata().map(|status| (status.dev(), status.ino()));
    if identity(file)? == identity(&other)? { Ok(other) } else { Err(ErrorKind::NotFound.into()) }
}
