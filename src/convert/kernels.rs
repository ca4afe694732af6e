//! Widening to float32, with the best instructions that the processor has.

use std::sync::LazyLock;

use half::f16;

use super::float8::Table;
use super::map;

/// Each function takes elements in native byte order, at any alignment, and fills the output.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub(super) float16: fn(&[u8], &mut [u8]),
    pub(super) bfloat16: fn(&[u8], &mut [u8]),
    pub(super) float8: fn(&Table, &[u8], &mut [u8]),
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
};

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
