//! The whole load. The input describes views of a storage, which are written as a sound ZIP.
//!
//! A view that fits its storage must give the elements that its description selects, and any
//! other must be refused.

#![no_main]

use std::io::Write;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use pthrs::{Checkpoint, DType, fuzzing};

const DTYPES: [DType; 12] = {
    use DType::*;
    [
        UInt8,
        Bool,
        Float8E4M3Fn,
        Float8E5M2,
        Float16,
        BFloat16,
        Float32,
        Int32,
        Float64,
        Int64,
        Complex64,
        Complex128,
    ]
};
const EXTREMES: [i64; 8] = [-1, i64::MIN, i64::MAX, 1 << 62, 1 << 61, 1 << 32, 1 << 31, 1 << 60];
const MOST_ELEMENTS: i128 = 1 << 12;

struct View {
    dtype: DType,
    offset: i64,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

fn number(input: &mut Unstructured) -> Result<i64> {
    Ok(match input.arbitrary::<u8>()? {
        byte @ 0..128 => i64::from(byte % 4),
        byte @ 128..240 => i64::from(byte - 128),
        240..248 => input.int_in_range(0..=2000)?,
        byte => EXTREMES[usize::from(byte - 248)],
    })
}

impl View {
    fn new(input: &mut Unstructured) -> Result<Self> {
        let (dtype, offset) = (*input.choose(&DTYPES)?, number(input)?);
        let axes = (0..input.int_in_range(0..=6)?).map(|_| Ok((number(input)?, number(input)?)));
        let (shape, strides) = axes.collect::<Result<_>>()?;
        Ok(Self { dtype, offset, shape, strides })
    }

    fn pickle(&self, storage: usize) -> Vec<u8> {
        let numbers = |list: &[i64]| list.iter().map(|n| format!("I{n}\n")).collect::<String>();
        let (shape, strides) = (numbers(&self.shape), numbers(&self.strides));
        let (offset, dtype) = (self.offset, self.dtype.name());
        let call = format!(
            "ctorch._utils\n_rebuild_tensor_v3\n(\
             (Vstorage\nctorch.storage\nUntypedStorage\nV0\nVcpu\nI{storage}\ntQ\
             I{offset}\n({shape}t({strides}tI00\n}}ctorch\n{dtype}\ntR"
        );
        call.into_bytes()
    }

    fn count(&self) -> i128 {
        self.shape.iter().fold(1, |count, &length| count.saturating_mul(length.into()))
    }

    /// Its elements by the definition of strides, if all are in the storage.
    fn gather(&self, storage: &[u8]) -> Option<Vec<u8>> {
        let (width, mut gathered) = (self.dtype.width(), Vec::new());
        for mut index in 0..self.count() {
            let mut at = i128::from(self.offset);
            for (&length, &stride) in self.shape.iter().zip(&self.strides).rev() {
                at += index % i128::from(length) * i128::from(stride);
                index /= i128::from(length);
            }
            gathered.extend(storage.chunks_exact(width).nth(usize::try_from(at).ok()?)?);
        }
        Some(gathered)
    }
}

fn zipped(records: &[(&str, &[u8])], deflate: bool) -> Vec<u8> {
    let (mut body, mut directory) = (Vec::new(), Vec::new());
    let wide = |number: usize| (number as u32).to_le_bytes();
    for &(name, content) in records {
        let mut packed = content.to_vec();
        if deflate {
            let mut encoder =
                flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(content).unwrap();
            packed = encoder.finish().unwrap();
        }
        let method = [20, 0, 0, 0, 8 * u8::from(deflate), 0, 0, 0, 0, 0];
        let crc = crc32fast::hash(content).to_le_bytes();
        let lengths = [wide(packed.len()), wide(content.len()), wide(name.len())];
        let common = [&method[..], &crc, lengths.as_flattened()].concat();
        let name = name.as_bytes();
        directory
            .extend([&b"PK\x01\x02\0\0"[..], &common, &[0; 10], &wide(body.len()), name].concat());
        body.extend([&b"PK\x03\x04"[..], &common, name, &packed].concat());
    }
    let count = records.len() as u8;
    let place = [[count, 0, count, 0], wide(directory.len()), wide(body.len())];
    [&body[..], &directory, b"PK\x05\x06\0\0\0\0", place.as_flattened(), &[0; 2]].concat()
}

fn run(input: &mut Unstructured) -> Result<()> {
    let (deflate, big_endian) = (input.ratio(1, 8)?, input.arbitrary()?);
    let storage = fuzzing::noise(input.int_in_range(0..=6000)?);
    let views = (0..input.int_in_range(1..=4)?).map(|_| View::new(input));
    let views: Vec<_> = views.collect::<Result<_>>()?;

    let calls: Vec<_> = views.iter().map(|view| view.pickle(storage.len())).collect();
    let pickle = [&b"("[..], &calls.concat(), b"l."].concat();
    let order = if big_endian { "big" } else { "little" }.as_bytes();
    let file =
        zipped(&[("a/data.pkl", &pickle), ("a/byteorder", order), ("a/data/0", &storage)], deflate);
    fuzzing::zip(&file).expect("a bad view is a fault of its tensor alone");
    let checkpoint = Checkpoint::from_bytes(file, &fuzzing::limits()).unwrap();

    for (name, view) in views.iter().enumerate() {
        let found = checkpoint.read(&name.to_string(), view.dtype);
        let mut axes = view.shape.iter().zip(&view.strides);
        if view.shape.iter().any(|&length| length < 0) {
            assert!(found.is_err(), "a negative size was accepted");
        } else if view.count() > 0 && axes.any(|(&length, &stride)| length > 1 && stride < 0) {
            assert!(found.is_err(), "a negative stride was accepted");
        } else if view.count() <= MOST_ELEMENTS {
            let mut expected = view.gather(&storage);
            if let Some(bytes) = &mut expected
                && big_endian != cfg!(target_endian = "big")
            {
                let parts = if view.dtype.name().starts_with("complex") { 2 } else { 1 };
                bytes.chunks_mut(view.dtype.width() / parts).for_each(<[u8]>::reverse);
            }
            // NumPy cannot hold every empty shape.
            let span = view.shape.iter().fold(1_i64, |span, &n| span.saturating_mul(n.max(1)));
            let excused = found.is_err() && span > 1 << 58;
            assert!(excused || found.ok() == expected, "tensor {name} was read wrongly");
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = run(&mut Unstructured::new(data));
});
