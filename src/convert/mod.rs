//! Conversions between dtypes, each rounding once, to nearest even.

mod float8;
mod kernels;
#[cfg(target_arch = "aarch64")]
mod neon;
mod overflow;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use half::f16;

use crate::dtype::Kind;
use crate::error::unsupported;
use crate::{DType, Result};
pub(crate) use kernels::Kernel;

/// Elements that pass through the stack at once.
const CHUNK: usize = 1024;

/// Choose the kernel and build the tables now, rather than on first use.
pub(crate) fn initialize() {
    Kernel::best();
    for &dtype in DType::ALL {
        float8::table(dtype);
    }
}

/// How stored elements become those of a result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    pub from: DType,
    pub to: DType,
    swap: bool,
}

impl Conversion {
    pub fn new(from: DType, to: DType, big_endian: bool) -> Result<Self> {
        use DType::{BFloat16, Complex32, Complex64, Float16, Float32, Float64};
        let real = matches!(from.kind(), Kind::Float | Kind::Integer | Kind::Bool);
        let to_float = matches!(to, Float64 | Float32 | Float16 | BFloat16);
        if from != to && !(real && to_float) && (from, to) != (Complex32, Complex64) {
            return Err(unsupported!("{} cannot be converted to {}", from.name(), to.name()));
        }
        Ok(Self { from, to, swap: from.width() > 1 && big_endian != cfg!(target_endian = "big") })
    }

    pub fn is_copy(self) -> bool {
        self.from == self.to && !self.swap
    }

    /// The two buffers hold the same number of elements, at any alignment.
    pub fn apply(self, input: &[u8], output: &mut [u8]) {
        if !self.swap {
            return convert(self.from, self.to, input, output);
        }
        let mut swapped = [0; CHUNK * 16];
        let outputs = output.chunks_mut(CHUNK * self.to.width());
        for (input, output) in input.chunks(CHUNK * self.from.width()).zip(outputs) {
            let swapped = &mut swapped[..input.len()];
            match self.from.component_width() {
                2 => map(input, swapped, |bytes| u16::from_le_bytes(bytes).to_be_bytes()),
                4 => map(input, swapped, |bytes| u32::from_le_bytes(bytes).to_be_bytes()),
                _ => map(input, swapped, |bytes| u64::from_le_bytes(bytes).to_be_bytes()),
            }
            convert(self.from, self.to, swapped, output);
        }
    }
}

#[inline]
fn map<const N: usize, const M: usize>(
    input: &[u8],
    output: &mut [u8],
    f: impl Fn([u8; N]) -> [u8; M],
) {
    for (input, output) in input.as_chunks().0.iter().zip(output.as_chunks_mut().0) {
        *output = f(*input);
    }
}

fn convert(from: DType, to: DType, input: &[u8], output: &mut [u8]) {
    let kernel = Kernel::best();
    if let (Some(table), DType::Float32) = (float8::table(from), to) {
        return (kernel.float8)(table, input, output);
    }
    match (from, to) {
        _ if from == to => output.copy_from_slice(input),
        (DType::Float16 | DType::Complex32, DType::Float32 | DType::Complex64) => {
            (kernel.float16)(input, output)
        }
        (DType::BFloat16, DType::Float32) => (kernel.bfloat16)(input, output),
        (DType::Float32, _) => from_float32(to, input, output),
        // Every narrower float is exactly a float32.
        _ if from.kind() == Kind::Float && from != DType::Float64 => {
            let mut singles = [0; CHUNK * 4];
            let outputs = output.chunks_mut(CHUNK * to.width());
            for (input, output) in input.chunks(CHUNK * from.width()).zip(outputs) {
                let singles = &mut singles[..input.len() / from.width() * 4];
                convert(from, DType::Float32, input, singles);
                from_float32(to, singles, output);
            }
        }
        (DType::Float64, _) => from_float64(to, input, output, f64::from_ne_bytes),
        (DType::Int64, DType::Float64) => {
            from_float64(to, input, output, |b| i64::from_ne_bytes(b) as f64)
        }
        (DType::UInt64, DType::Float64) => {
            from_float64(to, input, output, |b| u64::from_ne_bytes(b) as f64)
        }
        (DType::Int64, _) => from_float64(to, input, output, |bytes| {
            let number = i64::from_ne_bytes(bytes);
            sticky(number.unsigned_abs()).copysign(number as f64)
        }),
        (DType::UInt64, _) => from_float64(to, input, output, |b| sticky(u64::from_ne_bytes(b))),
        (DType::Int32, _) => from_float64(to, input, output, |b| i32::from_ne_bytes(b).into()),
        (DType::UInt32, _) => from_float64(to, input, output, |b| u32::from_ne_bytes(b).into()),
        (DType::Int16, _) => from_float64(to, input, output, |b| i16::from_ne_bytes(b).into()),
        (DType::UInt16, _) => from_float64(to, input, output, |b| u16::from_ne_bytes(b).into()),
        (DType::Int8, _) => from_float64(to, input, output, |b| i8::from_ne_bytes(b).into()),
        (DType::UInt8, _) => from_float64(to, input, output, |[byte]| byte.into()),
        (DType::Bool, _) => from_float64(to, input, output, |[byte]| u8::from(byte != 0).into()),
        _ => unreachable!("`Conversion::new` admits no other pair"),
    }
}

fn from_float32(to: DType, input: &[u8], output: &mut [u8]) {
    match to {
        DType::Float64 => map(input, output, |b| f64::from(f32::from_ne_bytes(b)).to_ne_bytes()),
        DType::BFloat16 => (Kernel::best().to_bfloat16)(input, output),
        _ => (Kernel::best().to_float16)(input, output),
    }
}

fn from_float64<const N: usize>(
    to: DType,
    input: &[u8],
    output: &mut [u8],
    read: impl Fn([u8; N]) -> f64,
) {
    match to {
        DType::Float64 => map(input, output, |b| read(b).to_ne_bytes()),
        DType::Float32 => map(input, output, |b| (read(b) as f32).to_ne_bytes()),
        DType::BFloat16 => map(input, output, |b| to_bfloat16(round_to_odd(read(b))).to_ne_bytes()),
        _ => map(input, output, |b| f16::from_f32(round_to_odd(read(b))).to_ne_bytes()),
    }
}

#[inline]
fn to_bfloat16(single: f32) -> u16 {
    let bits = single.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + ((bits >> 16) & 1));
    (if single.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16
}

/// To float32, setting the last bit where inexact, so that a second rounding is as the first.
#[inline]
fn round_to_odd(exact: f64) -> f32 {
    let rounded = exact as f32;
    if f64::from(rounded) == exact || exact.is_nan() {
        return rounded;
    }
    f32::from_bits((rounded.to_bits() - u32::from(f64::from(rounded).abs() > exact.abs())) | 1)
}

/// An integer as a float64 that narrows as it does: bits that do not fit leave a mark.
#[inline]
fn sticky(number: u64) -> f64 {
    const LOW: u64 = 0x7FF;
    let marked = (number & !LOW) | (((number & LOW) + LOW) & (LOW + 1));
    (if number >> 53 == 0 { number } else { marked }) as f64
}
