//! The float8 formats, as tables of float32 bits. Every entry's low half is zero.

use std::sync::OnceLock;

use half::f16;

use crate::DType;

pub(crate) type Table = [u32; 256];

const QUIET_NAN: u32 = 0x7FC0_0000;

pub(super) fn table(dtype: DType) -> Option<&'static Table> {
    static TABLES: [OnceLock<Table>; 5] = [const { OnceLock::new() }; 5];
    let (slot, decode): (usize, fn(u8) -> u32) = match dtype {
        DType::Float8E5M2 => (0, |code| f16::from_bits(u16::from(code) << 8).to_f32().to_bits()),
        DType::Float8E4M3Fn => {
            (1, |code| finite(code, 3, 7) | if code & 0x7F == 0x7F { 0x7FF0_0000 } else { 0 })
        }
        DType::Float8E4M3FnUz => {
            (2, |code| if code == 0x80 { QUIET_NAN } else { finite(code, 3, 8) })
        }
        DType::Float8E5M2FnUz => {
            (3, |code| if code == 0x80 { QUIET_NAN } else { finite(code, 2, 16) })
        }
        DType::Float8E8M0FnU => (4, |code| match code {
            0 => 1 << 22,
            0xFF => QUIET_NAN,
            _ => u32::from(code) << 23,
        }),
        _ => return None,
    };
    Some(TABLES[slot].get_or_init(|| std::array::from_fn(|code| decode(code as u8))))
}

fn finite(code: u8, fraction_bits: u32, bias: u32) -> u32 {
    let magnitude = u32::from(code & 0x7F);
    let (exponent, fraction) = (magnitude >> fraction_bits, magnitude % (1 << fraction_bits));
    let significand = fraction + (u32::from(exponent > 0) << fraction_bits);
    let unit = f32::from_bits((127 + exponent.max(1) - bias - fraction_bits) << 23);
    (significand as f32 * unit).to_bits() | (u32::from(code & 0x80) << 24)
}
