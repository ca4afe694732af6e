//! The AVX-512 and AVX2 kernels.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::float8::Table;
use super::kernels::{Kernel, SCALAR, blocks, narrow_to_bfloat16};

pub(super) fn avx512() -> Option<Kernel> {
    is_x86_feature_detected!("avx512f").then_some(Kernel {
        name: "avx512",
        // SAFETY: this kernel is handed out only where AVX-512F was detected.
        float16: |input, output| unsafe { float16_avx512(input, output) },
        // SAFETY: as above.
        bfloat16: |input, output| unsafe { bfloat16_avx512(input, output) },
        // SAFETY: as above.
        float8: |table, input, output| unsafe { float8_avx512(table, input, output) },
        ..avx2()?
    })
}

pub(super) fn avx2() -> Option<Kernel> {
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Kernel {
        name: "avx2",
        // SAFETY: this kernel is handed out only where AVX2 and F16C were detected.
        float16: |input, output| unsafe { float16_avx2(input, output) },
        // SAFETY: as above.
        bfloat16: |input, output| unsafe { bfloat16_avx2(input, output) },
        // SAFETY: as above.
        float8: |table, input, output| unsafe { float8_avx2(table, input, output) },
        // SAFETY: as above.
        to_float16: |input, output| unsafe { to_float16_avx2(input, output) },
        // SAFETY: as above.
        to_bfloat16: |input, output| unsafe { to_bfloat16_avx2(input, output) },
    })
}

#[inline]
fn load16(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: the array is as long as the vector, and the load needs no alignment.
    unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }
}

#[inline]
fn store16(bytes: &mut [u8; 16], vector: __m128i) {
    // SAFETY: the array is as long as the vector, and the store needs no alignment.
    unsafe { _mm_storeu_si128(bytes.as_mut_ptr().cast(), vector) }
}

#[inline]
#[target_feature(enable = "avx")]
fn load32(bytes: &[u8; 32]) -> __m256i {
    // SAFETY: the array is as long as the vector, and the load needs no alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx")]
fn store32(bytes: &mut [u8; 32], vector: __m256i) {
    // SAFETY: the array is as long as the vector, and the store needs no alignment.
    unsafe { _mm256_storeu_si256(bytes.as_mut_ptr().cast(), vector) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn store64(bytes: &mut [u8; 64], vector: __m512i) {
    // SAFETY: the array is as long as the vector, and the store needs no alignment.
    unsafe { _mm512_storeu_si512(bytes.as_mut_ptr().cast(), vector) }
}

#[target_feature(enable = "avx512f")]
fn float16_avx512(input: &[u8], output: &mut [u8]) {
    let widen = |halves| _mm512_castps_si512(_mm512_cvtph_ps(halves));
    blocks(input, output, |from, to| store64(to, widen(load32(from))), SCALAR.float16);
}

#[target_feature(enable = "avx512f")]
fn bfloat16_avx512(input: &[u8], output: &mut [u8]) {
    let widen = |halves| _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves));
    blocks(input, output, |from, to| store64(to, widen(load32(from))), SCALAR.bfloat16);
}

/// The table's sixteen rows stay in registers: a code's low five bits pick from a pair of rows,
/// and its high three bits pick the pair.
#[target_feature(enable = "avx512f")]
fn float8_avx512(table: &Table, input: &[u8], output: &mut [u8]) {
    let rows = table.as_chunks::<16>().0;
    // SAFETY: each row is as long as the vector, and the load needs no alignment.
    let rows: [_; 16] =
        std::array::from_fn(|at| unsafe { _mm512_loadu_si512(rows[at].as_ptr().cast()) });
    let step = |from: &[u8; 16], to: &mut [u8; 64]| {
        let codes = _mm512_cvtepu8_epi32(load16(from));
        let pair = |at: usize| _mm512_permutex2var_epi32(rows[at], codes, rows[at + 1]);
        let by = |bit, clear, set| {
            _mm512_mask_blend_epi32(
                _mm512_test_epi32_mask(codes, _mm512_set1_epi32(bit)),
                clear,
                set,
            )
        };
        let four = |at| by(32, pair(at), pair(at + 2));
        store64(to, by(128, by(64, four(0), four(4)), by(64, four(8), four(12))));
    };
    blocks(input, output, step, |from, to| (SCALAR.float8)(table, from, to));
}

#[target_feature(enable = "avx2,f16c")]
fn float16_avx2(input: &[u8], output: &mut [u8]) {
    let widen = |halves| _mm256_castps_si256(_mm256_cvtph_ps(halves));
    blocks(input, output, |from, to| store32(to, widen(load16(from))), SCALAR.float16);
}

#[target_feature(enable = "avx2")]
fn bfloat16_avx2(input: &[u8], output: &mut [u8]) {
    let widen = |halves| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves));
    blocks(input, output, |from, to| store32(to, widen(load16(from))), SCALAR.bfloat16);
}

#[target_feature(enable = "avx2,f16c")]
fn to_float16_avx2(input: &[u8], output: &mut [u8]) {
    let narrow = |bits| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(bits));
    let rest = |from: &[u8], to: &mut [u8]| {
        if !from.is_empty() {
            (SCALAR.to_float16)(from, to);
        }
    };
    blocks(input, output, |from, to| store16(to, narrow(load32(from))), rest);
}

#[target_feature(enable = "avx2")]
fn to_bfloat16_avx2(input: &[u8], output: &mut [u8]) {
    narrow_to_bfloat16(input, output);
}

#[target_feature(enable = "avx2")]
fn float8_avx2(table: &Table, input: &[u8], output: &mut [u8]) {
    let step = |from: &[u8; 8], to: &mut [u8; 32]| {
        let codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_ne_bytes(*from)));
        // SAFETY: each index is a zero-extended byte, and the table has 256 four-byte entries.
        store32(to, unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), codes) });
    };
    blocks(input, output, step, |from, to| (SCALAR.float8)(table, from, to));
}
