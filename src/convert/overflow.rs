//! Finding the finite values that a conversion made infinite.

use super::{CHUNK, Conversion};
use crate::DType;

impl Conversion {
    /// Whether some finite value of the stored dtype is too large for the target.
    fn can_overflow(self) -> bool {
        use DType::*;
        match self.to {
            Float32 => self.from == Float64,
            BFloat16 => matches!(self.from, Float64 | Float32),
            Float16 => {
                matches!(self.from, Float64 | Float32 | BFloat16 | Float8E8M0FnU)
                    || matches!(self.from, Int64 | Int32 | UInt64 | UInt32 | UInt16)
            }
            _ => false,
        }
    }

    /// Call `found` with the position of each element that `apply` turned from finite to infinite.
    ///
    /// Only the output is searched, while it is in the cache. The input is looked at again where
    /// that has an infinity, to tell those that were saved from those that are new.
    pub fn find_overflows(self, input: &[u8], output: &[u8], mut found: impl FnMut(usize)) {
        if !self.can_overflow() || !has_infinity(self.to, output) {
            return;
        }
        let widening = Self { to: DType::Float64, ..self };
        let mut exact = [[0; 8]; CHUNK];
        let inputs = input.chunks(CHUNK * self.from.width());
        let outputs = output.chunks(CHUNK * self.to.width());
        for (chunk, (input, output)) in inputs.zip(outputs).enumerate() {
            if !has_infinity(self.to, output) {
                continue;
            }
            let exact = &mut exact[..output.len() / self.to.width()];
            widening.apply(input, exact.as_flattened_mut());
            for (at, element) in output.chunks(self.to.width()).enumerate() {
                if f64::from_ne_bytes(exact[at]).is_finite() && has_infinity(self.to, element) {
                    found(chunk * CHUNK + at);
                }
            }
        }
    }
}

/// The folds have no early exit, so that they are compiled to vector instructions.
fn has_infinity(dtype: DType, values: &[u8]) -> bool {
    if dtype == DType::Float32 {
        let singles = values.as_chunks().0.iter().map(|bytes| u32::from_ne_bytes(*bytes));
        return singles.fold(0, |any, bits| any | u32::from(bits << 1 == 0x7F80_0000 << 1)) != 0;
    }
    let infinity: u16 = if dtype == DType::Float16 { 0x7C00 } else { 0x7F80 };
    let halves = values.as_chunks().0.iter().map(|bytes| u16::from_ne_bytes(*bytes));
    halves.fold(0, |any, bits| any | u16::from(bits << 1 == infinity << 1)) != 0
}
