//! Widening to float32 and narrowing from it, with the best instructions that the processor has.

use std::sync::LazyLock;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::float8::Table;
use super::{CHUNK, map, to_bfloat16};

/// Each function takes elements in native byte order, at any alignment, and fills the output.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub(super) float16: fn(&[u8], &mut [u8]),
    pub(super) bfloat16: fn(&[u8], &mut [u8]),
    pub(super) float8: fn(&Table, &[u8], &mut [u8]),
    pub(super) to_float16: fn(&[u8], &mut [u8]),
    pub(super) to_bfloat16: fn(&[u8], &mut [u8]),
}

pub(super) const SCALAR: Kernel = Kernel {
    name: "scalar",
    float16: |input, output| {
        map(input, output, |b| f16::from_ne_bytes(b).to_f32_const().to_ne_bytes())
    },
    bfloat16: |input, output| {
        map(input, output, |b| (u32::from(u16::from_ne_bytes(b)) << 16).to_ne_bytes())
    },
    float8: |table, input, output| {
        map(input, output, |[code]| table[usize::from(code)].to_ne_bytes())
    },
    to_float16: narrow_to_float16,
    to_bfloat16: narrow_to_bfloat16,
};

/// Through aligned arrays, which `half` converts with vector instructions where there are any.
fn narrow_to_float16(input: &[u8], output: &mut [u8]) {
    let (mut singles, mut halves) = ([0.0; CHUNK], [f16::ZERO; CHUNK]);
    let outputs = output.as_chunks_mut().0.chunks_mut(CHUNK);
    for (input, output) in input.as_chunks().0.chunks(CHUNK).zip(outputs) {
        for (single, bytes) in singles.iter_mut().zip(input) {
            *single = f32::from_ne_bytes(*bytes);
        }
        halves[..input.len()].convert_from_f32_slice(&singles[..input.len()]);
        for (bytes, half) in output.iter_mut().zip(&halves) {
            *bytes = half.to_ne_bytes();
        }
    }
}

/// It is inlined, so that it is compiled for its caller's vector instructions.
#[inline(always)]
pub(super) fn narrow_to_bfloat16(input: &[u8], output: &mut [u8]) {
    for (input, output) in input.as_chunks().0.iter().zip(output.as_chunks_mut().0) {
        *output = to_bfloat16(f32::from_ne_bytes(*input)).to_ne_bytes();
    }
}

impl Kernel {
    /// Those that this processor can run, the best first.
    pub(super) fn available() -> Vec<Self> {
        [
            #[cfg(target_arch = "x86_64")]
            super::x86::avx512(),
            #[cfg(target_arch = "x86_64")]
            super::x86::avx2(),
            #[cfg(target_arch = "aarch64")]
            super::neon::neon(),
            Some(SCALAR),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    pub fn best() -> &'static Self {
        static BEST: LazyLock<Kernel> = LazyLock::new(|| Kernel::available()[0]);
        &BEST
    }
}

/// Run a vector step over whole blocks, and a scalar function over what is left.
#[inline(always)]
pub(super) fn blocks<const N: usize, const M: usize>(
    input: &[u8],
    output: &mut [u8],
    step: impl Fn(&[u8; N], &mut [u8; M]),
    scalar: impl Fn(&[u8], &mut [u8]),
) {
    let ((inputs, input), (outputs, output)) = (input.as_chunks(), output.as_chunks_mut());
    for (input, output) in inputs.iter().zip(outputs) {
        step(input, output);
    }
    scalar(input, output);
}
