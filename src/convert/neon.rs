//! The NEON kernel.

#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::float8::Table;
use super::kernels::{Kernel, SCALAR, blocks};

pub(super) fn neon() -> Option<Kernel> {
    (cfg!(target_endian = "little") && is_aarch64_feature_detected!("neon")).then_some(Kernel {
        name: "neon",
        // SAFETY: this kernel is handed out only where NEON was detected.
        float16: |input, output| unsafe { float16(input, output) },
        // SAFETY: as above.
        bfloat16: |input, output| unsafe { bfloat16(input, output) },
        // SAFETY: as above.
        float8: |table, input, output| unsafe { float8(table, input, output) },
        ..SCALAR
    })
}

#[inline]
#[target_feature(enable = "neon")]
fn load(bytes: &[u8; 16]) -> uint8x16_t {
    // SAFETY: the array is as long as the vector, and bytes need no alignment.
    unsafe { vld1q_u8(bytes.as_ptr()) }
}

#[inline]
#[target_feature(enable = "neon")]
fn store(bytes: &mut [u8; 32], low: uint32x4_t, high: uint32x4_t) {
    let pair = uint8x16x2_t(vreinterpretq_u8_u32(low), vreinterpretq_u8_u32(high));
    // SAFETY: the array is as long as the two vectors, and bytes need no alignment.
    unsafe { vst1q_u8_x2(bytes.as_mut_ptr(), pair) }
}

#[target_feature(enable = "neon")]
fn float16(input: &[u8], output: &mut [u8]) {
    let step = |from: &[u8; 16], to: &mut [u8; 32]| {
        let (low, high): (uint32x4_t, uint32x4_t);
        // SAFETY: both instructions are base NEON, and touch only the registers named.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) load(from),
                low = out(vreg) low,
                high = out(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        store(to, low, high);
    };
    blocks(input, output, step, SCALAR.float16);
}

#[target_feature(enable = "neon")]
fn bfloat16(input: &[u8], output: &mut [u8]) {
    let step = |from: &[u8; 16], to: &mut [u8; 32]| {
        let halves = vreinterpretq_u16_u8(load(from));
        store(to, vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves));
    };
    blocks(input, output, step, SCALAR.bfloat16);
}

/// Only an entry's two high bytes can be other than zero, so each is looked up in its own table.
#[target_feature(enable = "neon")]
fn float8(table: &Table, input: &[u8], output: &mut [u8]) {
    let planes = [16, 24].map(|shift| table.map(|entry| (entry >> shift) as u8));
    let step = |from: &[u8; 16], to: &mut [u8; 64]| {
        let look_up = |plane: &[u8; 256]| {
            let (mut found, mut codes) = (vdupq_n_u8(0), load(from));
            for quarter in plane.as_chunks::<64>().0 {
                // SAFETY: the array is as long as the four vectors.
                found = vqtbx4q_u8(found, unsafe { vld1q_u8_x4(quarter.as_ptr()) }, codes);
                codes = vsubq_u8(codes, vdupq_n_u8(64));
            }
            found
        };
        let zero = vdupq_n_u8(0);
        let bytes = uint8x16x4_t(zero, zero, look_up(&planes[0]), look_up(&planes[1]));
        // SAFETY: the array is as long as the four vectors, which the store interleaves.
        unsafe { vst4q_u8(to.as_mut_ptr(), bytes) }
    };
    blocks(input, output, step, |from, to| (SCALAR.float8)(table, from, to));
}
