//! What the engine asks of a disk whose bytes are not cached.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use super::tests::{gathered, noise};
use super::*;
use crate::DType;
use crate::convert::Conversion;
use crate::tensor::elements;

const MIB: u64 = 1 << 20;
const SIZE: u64 = 20 * MIB + 1001;

#[derive(Clone, Copy, Default, PartialEq)]
enum Direct {
    #[default]
    Works,
    Refused,
    Fails,
    IsSlow,
}

#[derive(Default)]
struct Drive {
    bytes: Vec<u8>,
    direct: Direct,
    cached: Mutex<Vec<Range<u64>>>,
    read_directly: AtomicU64,
}

impl Source for Arc<Drive> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.cached.lock().unwrap().push(offset..offset + buffer.len() as u64);
        self.bytes.read_at(offset, buffer)
    }

    fn is_cold(&self, offset: u64) -> bool {
        !self.cached.lock().unwrap().iter().any(|range| range.contains(&offset))
    }

    fn uncached(&self) -> Option<Box<dyn Source + Send>> {
        (self.direct != Direct::Refused).then(|| Box::new(Uncached(self.clone())) as _)
    }
}

struct Uncached(Arc<Drive>);

impl Source for Uncached {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        assert_eq!((offset as usize | buffer.len() | buffer.as_ptr().addr()) % 4096, 0);
        buffer.fill(0xEE);
        match self.0.direct {
            Direct::Fails => return Err(std::io::Error::from(ErrorKind::InvalidInput).into()),
            Direct::IsSlow => std::thread::sleep(Duration::from_millis(60)),
            _ => {}
        }
        self.0.bytes.read_at(offset, buffer)?;
        self.0.read_directly.fetch_add(buffer.len() as u64, Relaxed);
        Ok(())
    }
}

fn drive(direct: Direct) -> Arc<Drive> {
    Arc::new(Drive { bytes: noise(SIZE as usize), direct, ..Drive::default() })
}

fn work<'a>(
    record: &'a Record,
    out: &'a mut [u8],
    offset: u64,
    shape: &[i64],
    strides: &[i64],
) -> Work<'a> {
    let conversion = Conversion::new(DType::UInt8, DType::UInt8, false).unwrap();
    let tile = Tile::contiguous(out, conversion, offset, shape, strides);
    Work { source: 0, record, tiles: tile.into_iter().collect(), check: None }
}

/// Read a view of the bytes, check it, and give the number that were read directly.
fn read(drive: &Arc<Drive>, offset: u64, shape: &[i64], strides: &[i64]) -> u64 {
    let record = Record::bare(b"data", 0, SIZE);
    let mut out = vec![0; elements(shape) as usize];
    let work = work(&record, &mut out, offset, shape, strides);
    execute(&[(drive, Tuning::default())], &mut [work], 2, &mut |_| Ok(())).unwrap();
    match strides {
        [1] => assert!(out == drive.bytes[offset as usize..][..out.len()]),
        _ => assert!(out == gathered(&drive.bytes, 1, offset as usize, shape, strides)),
    }
    drive.read_directly.swap(0, Relaxed)
}

fn read_all(drive: &Arc<Drive>) -> u64 {
    read(drive, 77, &[SIZE as i64 - 77], &[1])
}

#[test]
fn the_first_reader_goes_around_the_cache_and_the_second_fills_it() {
    let drive = drive(Direct::Works);
    assert!(read_all(&drive) >= 2 * MIB);
    drive.cached.lock().unwrap().truncate(1);
    assert_eq!(read_all(&drive), 0);
}

#[test]
fn reads_that_are_small_or_sparse_go_through_the_cache() {
    assert_eq!(read(&drive(Direct::Works), 1000, &[9_000_000], &[1]), 0);
    assert_eq!(read(&drive(Direct::Works), 0, &[20, 100], &[1 << 20, 1]), 0);
}

#[test]
fn a_view_with_small_gaps_is_read_directly() {
    assert!(read(&drive(Direct::Works), 5, &[6000, 2000], &[3001, 1]) > 0);
}

#[test]
fn direct_reads_that_cannot_be_made_are_made_in_the_usual_way() {
    for direct in [Direct::Refused, Direct::Fails] {
        assert_eq!(read_all(&drive(direct)), 0);
    }
}

#[test]
fn a_slow_disk_is_read_through_the_cache() {
    let (drive, record) = (drive(Direct::IsSlow), Record::bare(b"data", 0, SIZE));
    let mut out = vec![0; SIZE as usize];
    let mut works = [work(&record, &mut out, 0, &[SIZE as i64], &[1])];
    let sources: Sources = &[(&drive, Tuning::default())];
    let Plan { mut tasks, large, total } = plan::plan(&mut works, sources).unwrap();
    let ((done, stopped, fatal), disk) =
        (Default::default(), Disk::new(&tasks, &large, sources, 2));
    let shared = Shared { sources, large: &large, done, total, stopped, disk, fatal };
    // On one thread, so that the later tasks start after the first has been timed.
    Worker::new(&shared, None).drain(tasks.iter_mut());
    assert!((1..5 * MIB).contains(&drive.read_directly.load(Relaxed)));
}

#[test]
fn the_crc_covers_what_is_read_directly_and_the_ragged_end() {
    let crc = crc32fast::hash(&noise(SIZE as usize));
    for (stored, failures) in [(crc, 0), (crc ^ 1, 1)] {
        let (drive, mut record) = (drive(Direct::Works), Record::bare(b"data", 0, SIZE));
        record.crc = stored;
        let mut out = vec![0; SIZE as usize];
        let mut work = work(&record, &mut out, 0, &[SIZE as i64], &[1]);
        work.check = Some(Check::whole(&record));
        let report = execute(&[(&drive, Tuning::default())], &mut [work], 2, &mut |_| Ok(()));
        assert_eq!(report.unwrap().failures.len(), failures);
        assert!(out == drive.bytes && drive.read_directly.load(Relaxed) > 0);
    }
}
