//! Summing a block while it is on its way to memory.
//!
//! A CRC keeps the multiplier busy, and a copy waits for memory. In one loop, with stores that go
//! around the processor's caches, the two take as long as the copy alone. So bytes that need no CRC
//! come this way too, and their sum is dropped.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crc32fast::Hasher;

use super::worker::Copier;

/// A smaller call's output may stay in the last cache, where its reader would look for it.
const FEWEST_BYTES: u64 = 64 << 20;
const PAGE: usize = 4 << 10;

/// A copier, where it is known to beat reading straight into `out`, in a call that reads
/// `total` bytes.
///
/// That is on AMD's processors, which alone have SSE4a, and in memory that is already in use, as
/// judged by its last page. A new page has just been zeroed, and so is in the caches that the
/// stores go around.
pub(super) fn copier(out: &[u8], total: u64) -> Option<Copier> {
    let repays = total > FEWEST_BYTES && is_x86_feature_detected!("sse4a");
    copiers().next().filter(|_| repays && out.last().is_some_and(is_resident))
}

/// Those that this processor can run, the fastest first.
fn copiers() -> impl Iterator<Item = Copier> {
    // SAFETY: it is handed out only where its instructions were detected.
    let wide: Copier = |from, to, crc| unsafe { avx512::copy(from, to, crc) };
    // SAFETY: likewise.
    let narrow: Copier = |from, to, crc| unsafe { avx2::copy(from, to, crc) };
    [(is_x86_feature_detected!("avx512f"), wide), (is_x86_feature_detected!("avx2"), narrow)]
        .into_iter()
        .filter(|(is_detected, _)| *is_detected && is_x86_feature_detected!("vpclmulqdq"))
        .map(|(_, copier)| copier)
}

fn is_resident(byte: &u8) -> bool {
    let page = std::ptr::from_ref(byte).map_addr(|address| address - address % PAGE);
    let mut state = 0_u8;
    // SAFETY: it writes one byte for the one page, and does not touch the page itself.
    unsafe { libc::mincore(page.cast_mut().cast(), 1, &raw mut state) == 0 && state & 1 == 1 }
}

/// `x` to this power, modulo CRC-32's polynomial, with its bits as the multiplier takes them.
const fn power(exponent: usize) -> i64 {
    let (mut remainder, mut done) = (1_u32 << 31, 0);
    while done < exponent {
        (remainder, done) = ((remainder >> 1) ^ ((remainder & 1) * 0xEDB8_8320), done + 1);
    }
    (remainder as i64) << 1
}

/// `copy`, in a module that has named a `Vector` and the instructions for it.
macro_rules! copy_with {
    ($features:literal) => {
        /// What one turn of the loop takes: enough sums at once to hide the multiplier's latency.
        type Stride = [Vector; 4];

        #[target_feature(enable = $features)]
        pub(super) fn copy(from: &[u8], to: &mut [u8], crc: &mut Hasher) {
            assert_eq!(from.len(), to.len());
            // SAFETY: any bytes are a vector, and any vector is bytes.
            let (to_head, to_body, to_tail) = unsafe { to.align_to_mut::<Stride>() };
            let (head, rest) = from.split_at(to_head.len());
            let (body, tail) = rest.split_at(size_of_val(to_body));
            to_head.copy_from_slice(head);
            crc.update(head);
            if !body.is_empty() {
                let sum = copy_strides(body, to_body);
                crc.combine(&Hasher::new_with_initial_len(sum, body.len() as u64));
            }
            to_tail.copy_from_slice(tail);
            crc.update(tail);
        }

        /// The CRC of what it copies, which is at least one stride.
        ///
        /// Each stride is folded onto the next, which keeps the CRC as it is. The library sums the
        /// last.
        #[target_feature(enable = $features)]
        fn copy_strides(from: &[u8], to: &mut [Stride]) -> u32 {
            const BITS: usize = 8 * size_of::<Stride>();
            let factors = _mm_set_epi64x(const { power(BITS - 32) }, const { power(BITS + 32) });
            let factors = broadcast(factors);
            // What the strides so far add to the next. A CRC starts by inverting four bytes.
            let mut carried = [zero(); 4];
            carried[0] = widen(_mm_cvtsi32_si128(-1));
            let (vectors, mut sums) = (from.as_chunks::<{ size_of::<Vector>() }>().0, carried);
            for (from, to) in vectors.as_chunks::<4>().0.iter().zip(to) {
                for at in 0..4 {
                    // SAFETY: the array is as long as the vector, and the load needs no alignment.
                    let vector = unsafe { load(from[at].as_ptr().cast()) };
                    // SAFETY: `to[at]` is aligned, and nothing uses it before the fence.
                    unsafe { stream(&raw mut to[at], vector) };
                    sums[at] = xor(carried[at], vector);
                    carried[at] = xor(
                        multiply::<0x00>(sums[at], factors),
                        multiply::<0x11>(sums[at], factors),
                    );
                }
            }
            _mm_sfence();
            // SAFETY: any vector is bytes.
            let last = unsafe { std::mem::transmute::<Stride, [u8; size_of::<Stride>()]>(sums) };
            let mut crc = Hasher::new_with_initial(u32::MAX);
            crc.update(&last);
            crc.finalize()
        }
    };
}

mod avx512 {
    use super::{
        __m512i as Vector, _mm512_broadcast_i32x4 as broadcast,
        _mm512_clmulepi64_epi128 as multiply, _mm512_loadu_si512 as load,
        _mm512_setzero_si512 as zero, _mm512_stream_si512 as stream, _mm512_xor_si512 as xor,
        _mm512_zextsi128_si512 as widen, *,
    };

    copy_with!("avx512f,vpclmulqdq");
}

mod avx2 {
    use super::{
        __m256i as Vector, _mm256_broadcastsi128_si256 as broadcast,
        _mm256_clmulepi64_epi128 as multiply, _mm256_loadu_si256 as load,
        _mm256_setzero_si256 as zero, _mm256_stream_si256 as stream, _mm256_xor_si256 as xor,
        _mm256_zextsi128_si256 as widen, *,
    };

    copy_with!("avx2,vpclmulqdq");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::tests::noise;

    #[test]
    fn a_copy_is_exact_and_has_the_librarys_crc_at_any_length_and_alignment() {
        copiers().for_each(check);
    }

    fn check(copy: Copier) {
        let bytes = noise(300_000);
        let (earlier, rest) = bytes.split_at(7);
        for (length, shift) in (0..1100).chain([256 << 10]).zip((0..67).cycle()) {
            let (from, mut out) = (&rest[length % 5..][..length], vec![0xAA; length + 140]);
            let mut expected = out.clone();
            expected[shift..][..length].copy_from_slice(from);
            let mut crc = Hasher::new();
            crc.update(earlier);
            copy(from, &mut out[shift..][..length], &mut crc);
            assert!(out == expected, "{length} bytes at {shift}");
            // A record's parts are joined, which takes their lengths too.
            let mut whole = Hasher::new();
            whole.update(earlier);
            whole.combine(&crc);
            assert_eq!(whole.finalize(), crc32fast::hash(&[earlier, earlier, from].concat()));
        }
    }

    #[test]
    fn only_touched_memory_is_resident() {
        let mut memory = memmap2::MmapMut::map_anon(4 * PAGE).unwrap();
        assert!(!is_resident(&memory[PAGE + 9]));
        memory[PAGE] = 1;
        assert!(is_resident(&memory[PAGE + 9]));
    }
}
