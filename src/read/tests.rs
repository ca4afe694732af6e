use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::DType;
use crate::convert::Conversion;
use crate::record::DEFLATED;
use crate::tensor::{elements, reach};

pub(super) fn noise(length: usize) -> Vec<u8> {
    (0..length as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

fn stored(content: &[u8], deflate: bool) -> (Vec<u8>, Record) {
    let record =
        Record { crc: crc32fast::hash(content), ..Record::bare(b"data", 0, content.len() as u64) };
    if !deflate {
        return (content.to_vec(), record);
    }
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    let bytes = encoder.finish().unwrap();
    let packed = bytes.len() as u64;
    (bytes, Record { method: DEFLATED, packed, end: packed, ..record })
}

/// Each element, fetched by the definition of strides.
pub(super) fn gathered(
    content: &[u8],
    width: usize,
    offset: usize,
    shape: &[i64],
    strides: &[i64],
) -> Vec<u8> {
    let element = |mut index: i64| {
        let mut at = offset;
        for (length, stride) in shape.iter().zip(strides).rev() {
            (at, index) = (at + (index % length * stride) as usize * width, index / length);
        }
        &content[at..at + width]
    };
    (0..elements(shape) as i64).flat_map(element).copied().collect()
}

struct Case {
    dtypes: (DType, DType),
    offset: u64,
    shape: Vec<i64>,
    strides: Vec<i64>,
    tuning: Tuning,
}

impl Case {
    fn read(&self, source: &Vec<u8>, record: &Record) -> Result<Vec<u8>> {
        let conversion = Conversion::new(self.dtypes.0, self.dtypes.1, false)?;
        let mut out = vec![0xAA; elements(&self.shape) as usize * self.dtypes.1.width()];
        let tile = Tile::contiguous(&mut out, conversion, self.offset, &self.shape, &self.strides);
        let check = Some(Check::whole(record));
        let work = Work { source: 0, record, tiles: tile.into_iter().collect(), check };
        let mut failures =
            execute(&[(source, self.tuning)], &mut [work], 3, &mut |_| Ok(()))?.failures;
        failures.pop().map_or(Ok(out), |(_, error)| Err(error))
    }

    fn check(&self, deflate: bool) {
        let width = self.dtypes.0.width();
        let content =
            noise(self.offset as usize + reach(&self.shape, &self.strides) as usize * width + 5);
        let mut expected =
            gathered(&content, width, self.offset as usize, &self.shape, &self.strides);
        if self.dtypes.0 != self.dtypes.1 {
            expected = expected.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        }
        let (source, record) = stored(&content, deflate);
        assert!(self.read(&source, &record).unwrap() == expected);
        let damaged = Record { crc: record.crc.wrapping_add(1).max(1), ..record };
        assert!(self.read(&source, &damaged).unwrap_err().to_string().contains("CRC"));
    }
}

const WIDENED: (DType, DType) = (DType::BFloat16, DType::Float32);

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn any_view_is_gathered_and_checked(
        axes in prop::collection::vec((0..35_i64, prop_oneof![0..3_i64, 0..200_i64]), 0..4),
        dtype in prop::sample::select(vec![DType::UInt8, DType::BFloat16, DType::Int32, DType::Int64, DType::Complex128]),
        offset in 0..40_u64,
        block in prop_oneof![16..600_u64, Just(CACHE_BLOCK)],
        gap in 0..100_u64,
        deflate: bool,
        serial: bool,
    ) {
        let (shape, strides) = axes.into_iter().unzip();
        let dtypes = if dtype == WIDENED.0 && offset % 2 == 0 { WIDENED } else { (dtype, dtype) };
        Case { dtypes, offset, shape, strides, tuning: Tuning { block, gap, serial } }.check(deflate);
    }
}

#[test]
fn large_views_are_split_across_threads() {
    let tuning = Tuning::default();
    for (strides, deflate) in
        [([1300, 1], false), ([1, 1701], false), ([0, 1], false), ([1400, 1], true)]
    {
        let (shape, strides) = (vec![1701, 1300], strides.to_vec());
        Case { dtypes: WIDENED, offset: 6, shape, strides, tuning }.check(deflate);
    }
}

#[test]
fn a_source_that_ends_early_fails_its_record() {
    let (mut source, record) = stored(&noise(600_000), false);
    source.pop();
    let (dtypes, tuning) = ((DType::UInt8, DType::UInt8), Tuning::default());
    let case = Case { dtypes, offset: 0, shape: vec![600_000], strides: vec![1], tuning };
    assert!(case.read(&source, &record).unwrap_err().to_string().contains("truncated"));
}

#[test]
fn a_crc_is_carried_from_one_call_to_the_next() {
    let content = noise(1000);
    let (source, sound) = stored(&content, false);
    let damaged = Record { crc: sound.crc ^ 1, ..sound.clone() };
    let run = |record, start, end, crc| {
        let work = Work {
            source: 0,
            record,
            tiles: SmallVec::new(),
            check: Some(Check { start, end, crc }),
        };
        execute(&[(&source, Tuning::default())], &mut [work], 1, &mut |_| Ok(())).unwrap()
    };
    let crc = crc32fast::hash(&content[..300]);
    assert_eq!(run(&damaged, 0, 300, 0).sums, [(0, crc)]);
    assert!(run(&sound, 300, 1000, crc).failures.is_empty());
    assert_eq!(run(&damaged, 300, 1000, crc).failures.len(), 1);
}
