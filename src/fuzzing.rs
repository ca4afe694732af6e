//! What the targets in `fuzz/` check. An error is a good outcome, and a panic is a finding.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::container::{self, Archive};
use crate::convert::Conversion;
use crate::limits::Parsing;
use crate::read::{self, Check, Tile, Tuning, Work};
use crate::record::{Header, Record};
use crate::source::{Source, Span, little_endian};
use crate::table::Table;
use crate::tensor::{View, elements};
use crate::{DType, Limits, Result, formats};

const MOST_BYTES: u64 = 1 << 18;
const TARGETS: [DType; 4] = [DType::Float32, DType::Float64, DType::Float16, DType::BFloat16];

/// Limits under which every input is quick.
pub fn limits() -> Limits {
    Limits {
        max_bytes: Some(MOST_BYTES),
        max_objects: 20_000,
        max_tensors: 500,
        max_depth: 50,
        max_memory: Some(4 << 20),
    }
}

/// Bytes with no short period, so that a misplaced read shows.
pub fn noise(length: u32) -> Vec<u8> {
    (0..length).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect()
}

fn parsing() -> Parsing {
    Parsing { roots: vec!["state_dict".into(), "model".into()], ..limits().parsing(0) }
}

/// A ZIP's records lie apart, within the file, and have their declared lengths.
pub fn zip(data: &[u8]) -> Result<()> {
    let source = Span::whole(data);
    let archive = Archive::zip(&source, 0..data.len() as u64, &parsing())?;
    let mut records: Vec<_> = archive.records().iter().collect();
    records.sort_by_key(|record| record.start);
    let mut end = 0;
    for record in records {
        assert!(end <= record.start && record.start < record.end);
        end = record.end;
        if record.size <= MOST_BYTES
            && let Ok(content) = record.content(&source)
        {
            assert_eq!(content.len() as u64, record.size);
        }
    }
    assert!(end <= data.len() as u64);
    for root in formats::roots(&archive)?.into_iter().take(2) {
        check_table(&source, &formats::parse_zip(&archive, &source, root, &parsing())?);
    }
    Ok(())
}

/// A TAR, a legacy stream or a plain pickle.
pub fn container(data: &[u8]) -> Result<()> {
    let (source, range) = (Span::whole(data), 0..data.len() as u64);
    let table = if data.get(..512).is_some_and(container::is_tar_header) {
        formats::parse_tar(&Archive::tar(&source, range, &parsing())?, &source, &parsing())?
    } else {
        formats::parse_stream(&source, range, &parsing())?
    };
    check_table(&source, &table);
    Ok(())
}

/// The length of a safetensors file's data, and then its header. What is taken from the header is
/// what a general JSON parser finds there, and its tensors fill the data.
pub fn safetensors(data: &[u8]) {
    let Some((length, text)) = data.split_first_chunk::<8>() else { return };
    let length = u64::from_le_bytes(*length);
    let Some(header) = formats::safetensors::header(text, length) else { return };
    let json: serde_json::Value = serde_json::from_slice(text).expect("a header is JSON");
    let members = header.entries.len() + usize::from(header.metadata.is_some());
    assert_eq!(json.as_object().map(serde_json::Map::len), Some(members));
    let mut filled = 0;
    for entry in &header.entries {
        let (fields, [begin, end]) = (&json[&*entry.name], entry.offsets);
        let mut shape = entry.shape.to_vec();
        if entry.dtype == DType::Float4E2M1FnX2 {
            *shape.last_mut().expect("pairs lie along an axis") *= 2;
        }
        assert_eq!(fields["shape"], serde_json::json!(shape));
        assert_eq!(fields["data_offsets"], serde_json::json!([begin, end]));
        assert_eq!(end - begin, elements(&entry.shape) * entry.dtype.width() as u64);
        assert!(end <= length);
        filled += end - begin;
    }
    assert_eq!(filled, length);
}

/// The sizes of the storages `0` to `15`, as two bytes each, and then a `data.pkl`.
pub fn pickle(data: &[u8]) -> Result<()> {
    const LARGEST: u64 = 4096;
    let Some((sizes, pickle)) = data.split_first_chunk::<32>() else { return Ok(()) };
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| noise(LARGEST as u32));
    let source = [&NOISE, pickle].concat();
    let storage = |(key, size)| {
        Record::bare(format!("data/{key}").as_bytes(), 0, little_endian(size).min(LARGEST))
    };
    let mut records: Vec<_> = sizes.chunks(2).enumerate().map(storage).collect();
    records.push(Record::bare(b"data.pkl", LARGEST, pickle.len() as u64));
    check_table(&source, &formats::parse_zip(&Archive::new(records)?, &source, b"", &parsing())?);
    Ok(())
}

/// Names are distinct, and every view reads as a plain loop over its elements says it should.
fn check_table(source: &dyn Source, table: &Table) {
    let names: foldhash::HashSet<_> = table.names.iter().collect();
    assert_eq!(names.len(), table.names.rows.len(), "a name repeats");

    let (mut by_record, mut left) = (BTreeMap::<u32, Vec<View>>::new(), MOST_BYTES / 16);
    for view in (0..names.len()).filter_map(|row| table.tensor(row).view()) {
        if let Some(rest) = left.checked_sub(elements(&view.shape)) {
            left = rest;
            by_record.entry(view.place.record).or_default().push(view);
        }
    }
    let heap = Span::whole(&table.graph.arena.heap);
    for (index, views) in by_record {
        let record = &table.graph.records[index];
        if record.size <= MOST_BYTES {
            check_views(
                if record.header == Header::Inline { &heap } else { source },
                record,
                &views,
            );
        }
    }
}

fn check_views(source: &dyn Source, record: &Record, views: &[View]) {
    // The choices follow from the input, so that a finding repeats.
    let choice = views.iter().fold(0, |sum, view| sum + elements(&view.shape)) as usize;
    let block = [16, 100, 1000, 1 << 16][choice % 4];
    let tuning = Tuning { block, gap: [0, 7, 4096][choice % 3], serial: choice % 5 == 0 };
    let prepare = |view: &View| {
        let to = |to| Conversion::new(view.place.dtype, to, view.place.big_endian).ok();
        let converted = TARGETS.get(choice % 7).copied().and_then(to);
        let conversion = converted.or(to(view.place.dtype)).expect("a dtype converts to itself");
        (conversion, vec![0xAA; elements(&view.shape) as usize * conversion.to.width()])
    };
    let mut outputs: Vec<_> = views.iter().map(prepare).collect();
    let tiles = outputs.iter_mut().zip(views).filter_map(|((conversion, out), view)| {
        Tile::contiguous(out, *conversion, view.place.offset, &view.shape, &view.strides)
    });
    let work =
        Work { source: 0, record, tiles: tiles.collect(), check: Some(Check::whole(record)) };
    let any = !work.tiles.is_empty();
    let report = read::execute(&[(source, tuning)], &mut [work], 1, &mut |_| Ok(()));
    let failures = report.expect("a record's fault stays local").failures;

    let Ok(content) = record.content(source) else {
        // Without a CRC, the engine need not inflate what follows the last view.
        return assert!(!any || record.crc == 0 || !failures.is_empty(), "damage went unnoticed");
    };
    assert!(failures.is_empty(), "a sound record failed: {failures:?}");
    for ((conversion, out), view) in outputs.iter().zip(views) {
        let mut expected = vec![0; out.len()];
        conversion.apply(&gather(&content, view), &mut expected);
        assert!(*out == expected, "{view:?} was read wrongly");
    }
}

fn gather(content: &[u8], view: &View) -> Vec<u8> {
    let (width, mut gathered) = (view.place.dtype.width(), Vec::new());
    for mut index in 0..elements(&view.shape) as i64 {
        let mut at = view.place.offset as usize;
        for (length, stride) in view.shape.iter().zip(&view.strides).rev() {
            (at, index) = (at + (index % length * stride) as usize * width, index / length);
        }
        gathered.extend_from_slice(&content[at..at + width]);
    }
    gathered
}
