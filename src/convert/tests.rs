use super::*;

/// A float's value by the IEEE 754 definition, for the codes that are finite.
fn by_definition(code: u32, exponent_bits: u32, fraction_bits: u32, bias: i32) -> f32 {
    let fraction = f64::from(code % (1 << fraction_bits)) / f64::from(1 << fraction_bits);
    let exponent = ((code >> fraction_bits) % (1 << exponent_bits)) as i32;
    let size = (fraction + f64::from(u8::from(exponent > 0))) * 2_f64.powi(exponent.max(1) - bias);
    (if code >> (exponent_bits + fraction_bits) == 1 { -size } else { size }) as f32
}

fn float16_bits(code: u32) -> u32 {
    let (sign, fraction) = ((code >> 15) << 31, code & 0x3FF);
    match code & 0x7C00 {
        0x7C00 if fraction == 0 => sign | 0x7F80_0000,
        0x7C00 => sign | 0x7FC0_0000 | (fraction << 13),
        _ => by_definition(code, 5, 10, 15).to_bits(),
    }
}

/// Every code, then short runs at every alignment, with guard bytes around the output.
fn check(
    name: &str,
    width: usize,
    widen: impl Fn(&[u8], &mut [u8]),
    expected: impl Fn(u32) -> u32,
) {
    let count = 1_u32 << (8 * width);
    let runs = (0..70).flat_map(|length| (0..8).map(move |shift| (length, shift)));
    for (length, shift) in runs.chain([(count, 0), (count, 1)]) {
        let codes: Vec<u32> = (0..length).map(|at| (at * 40_503 + length) % count).collect();
        let mut input = vec![0; shift];
        input.extend(codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(width)));
        let mut wanted = vec![0xAA; 7 - shift];
        wanted
            .extend(codes.iter().flat_map(|&code| expected(code).to_le_bytes()).chain([0xAA; 64]));
        let mut output = vec![0xAA; wanted.len()];
        widen(&input[shift..], &mut output[7 - shift..][..4 * codes.len()]);
        assert!(output == wanted, "{name}: {length} elements at offset {shift}");
    }
}

#[test]
fn every_kernel_widens_every_input() {
    for kernel in Kernel::available() {
        println!("kernel {}", kernel.name);
        check(kernel.name, 2, kernel.float16, float16_bits);
        check(kernel.name, 2, kernel.bfloat16, |code| code << 16);
        for table in DType::ALL.iter().filter_map(|&dtype| float8::table(dtype)) {
            check(
                kernel.name,
                1,
                |from, to| (kernel.float8)(table, from, to),
                |code| table[code as usize],
            );
        }
    }
}

/// Singles at, and on either side of, every point halfway between two halves of either kind.
fn singles_around_midpoints() -> impl Iterator<Item = f32> {
    let midpoints = (0..1_u32 << 20).map(|high| high << 12);
    midpoints.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]).map(f32::from_bits)
}

#[test]
fn every_kernel_narrows_as_the_half_crate_does_without_vectors() {
    let singles: Vec<f32> = singles_around_midpoints().collect();
    let mut input = vec![0];
    input.extend(singles.iter().flat_map(|single| single.to_ne_bytes()));
    let expected = |narrow: fn(f32) -> [u8; 2]| singles.iter().flat_map(|&s| narrow(s)).collect();
    let float16: Vec<u8> = expected(|single| f16::from_f32_const(single).to_ne_bytes());
    let bfloat16: Vec<u8> = expected(|single| half::bf16::from_f32_const(single).to_ne_bytes());
    for kernel in Kernel::available() {
        for (narrow, wanted) in [(kernel.to_float16, &float16), (kernel.to_bfloat16, &bfloat16)] {
            for count in (0..70).chain([singles.len()]) {
                let mut output = vec![0xAA; 2 * count];
                narrow(&input[1..][..4 * count], &mut output);
                assert!(output == wanted[..2 * count], "{}: {count} elements", kernel.name);
            }
        }
    }
}

#[test]
fn only_finite_values_that_became_infinite_are_overflows() {
    let mut singles = vec![65_504.0; 3 * CHUNK];
    singles[1] = f32::INFINITY;
    singles[2] = f32::NAN;
    singles[CHUNK + 3] = -65_520.0;
    let input: Vec<u8> = singles.iter().flat_map(|single| single.to_ne_bytes()).collect();
    let conversion = Conversion::new(DType::Float32, DType::Float16, false).unwrap();
    let (mut output, mut found) = (vec![0; input.len() / 2], Vec::new());
    conversion.apply(&input, &mut output);
    conversion.find_overflows(&input, &output, |position| found.push(position));
    assert_eq!(found, [CHUNK + 3]);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_is_chosen_on_arm() {
    assert_eq!(Kernel::best().name, "neon");
}

#[test]
fn float8_tables_follow_their_definitions() {
    for code in 0..256 {
        let entry = |dtype| f32::from_bits(float8::table(dtype).unwrap()[code as usize]);
        let expect = |dtype, is_nan: bool, value: f32| {
            let same = if is_nan {
                entry(dtype).is_nan()
            } else {
                entry(dtype).to_bits() == value.to_bits()
            };
            assert!(same, "{dtype:?} {code}");
        };
        expect(DType::Float8E4M3Fn, code & 0x7F == 0x7F, by_definition(code, 4, 3, 7));
        expect(DType::Float8E4M3FnUz, code == 0x80, by_definition(code, 4, 3, 8));
        expect(DType::Float8E5M2FnUz, code == 0x80, by_definition(code, 5, 2, 16));
        expect(DType::Float8E5M2, code & 0x7F > 0x7C, f32::from_bits(float16_bits(code << 8)));
        expect(DType::Float8E8M0FnU, code == 0xFF, 2_f64.powi(code as i32 - 127) as f32);
    }
}

fn narrowed(from: DType, to: DType, input: &[u8]) -> u16 {
    let mut output = [0; 2];
    Conversion::new(from, to, false).unwrap().apply(input, &mut output);
    u16::from_ne_bytes(output)
}

#[test]
fn narrowing_rounds_once_to_nearest_even() {
    for (to, exponent_bits, fraction_bits, bias) in
        [(DType::Float16, 5, 10, 15), (DType::BFloat16, 8, 7, 127)]
    {
        let value =
            |code: u16| f64::from(by_definition(code.into(), exponent_bits, fraction_bits, bias));
        let infinity = ((1 << exponent_bits) - 1) << fraction_bits;
        for below in 0..infinity - 1 {
            let tie = (value(below) + value(below + 1)) / 2.0;
            let wide = [tie.next_down(), tie, tie.next_up()]
                .map(|x| narrowed(DType::Float64, to, &x.to_le_bytes()));
            let tie = tie as f32;
            let single = [tie.next_down(), tie, tie.next_up()]
                .map(|x| narrowed(DType::Float32, to, &x.to_le_bytes()));
            assert_eq!([wide, single], [[below, below + below % 2, below + 1]; 2]);
        }
    }
}

#[test]
fn a_large_integer_just_past_a_tie_rounds_up() {
    let tie = (1_i64 << 62) + (1 << 54);
    let codes =
        [tie, tie + 1, -tie - 1].map(|n| narrowed(DType::Int64, DType::BFloat16, &n.to_le_bytes()));
    assert_eq!(codes, [0x5E80, 0x5E81, 0xDE81]);
}

#[test]
fn a_narrowed_nan_is_quiet_and_keeps_its_sign() {
    let signalling = 0xFF80_0001_u32.to_le_bytes();
    assert_eq!(narrowed(DType::Float32, DType::Float16, &signalling), 0xFE00);
    assert_eq!(narrowed(DType::Float32, DType::BFloat16, &signalling), 0xFFC0);
}
