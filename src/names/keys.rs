//! A mapping's keys: which are the same, and how each is written in a name.

use std::borrow::Cow;

use num_bigint::BigInt;

use crate::pickle::Item;

/// A longer integer would take too long to write in decimal.
const LONGEST_INTEGER_BITS: u64 = 2040;

/// Equal for the keys that a dict would take to be one.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Key<'a> {
    None,
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Int(i64),
    Big(&'a BigInt),
    Float(u64),
}

impl<'a> Key<'a> {
    /// `None` for a key that equals no other.
    #[inline]
    pub fn of(item: Item<'a>) -> Option<Self> {
        Some(match item {
            Item::None => Self::None,
            Item::Text(text) | Item::OldText(text) => Self::Text(text),
            Item::Bytes(bytes) => Self::Bytes(bytes),
            Item::Bool(flag) => Self::Int(flag.into()),
            Item::Int(number) => Self::Int(number),
            Item::Big(number) if number.bits() <= LONGEST_INTEGER_BITS => Self::Big(number),
            Item::Float(x) if x.fract() == 0.0 && x.abs() < 2_f64.powi(63) => Self::Int(x as i64),
            Item::Float(x) if !x.is_nan() => Self::Float(x.to_bits()),
            _ => return None,
        })
    }
}

/// A key as a step. `None` for one that goes by its position.
#[inline]
pub(super) fn text(item: Item<'_>) -> Option<Cow<'_, [u8]>> {
    let written = match item {
        Item::Text(text) => return Some(text.into()),
        Item::OldText(bytes) | Item::Bytes(bytes) => match String::from_utf8_lossy(bytes) {
            Cow::Borrowed(_) => return Some(bytes.into()),
            Cow::Owned(replaced) => replaced,
        },
        Item::None => "None".into(),
        Item::Bool(flag) => if flag { "True" } else { "False" }.into(),
        Item::Int(number) => number.to_string(),
        Item::Big(number) if number.bits() <= LONGEST_INTEGER_BITS => number.to_string(),
        Item::Float(number) => float_repr(number),
        _ => return None,
    };
    Some(written.into_bytes().into())
}

/// Python's `repr`: the shortest digits that read back, with an exponent outside 1e-4..1e16.
fn float_repr(number: f64) -> String {
    if !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    // Where two strings of the shortest length read back, Python rounds to even.
    let shortest = format!("{number:e}");
    let count =
        shortest.bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).count();
    let nearest = format!("{number:.0$e}", count - 1);
    let scientific = if nearest.parse() == Ok(number) { nearest } else { shortest };
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    let exponent: i32 = exponent.parse().unwrap_or_default();
    if !(-4..16).contains(&exponent) {
        return format!("{mantissa}e{exponent:+03}");
    }
    let sign = if number.is_sign_negative() { "-" } else { "" };
    let digits = mantissa.replace(['-', '.'], "");
    match usize::try_from(exponent + 1) {
        Ok(whole @ 1..) if whole >= digits.len() => format!("{sign}{digits:0<whole$}.0"),
        Ok(whole @ 1..) => format!("{sign}{}.{}", &digits[..whole], &digits[whole..]),
        _ => format!("{sign}0.{}{digits}", "0".repeat((-exponent - 1) as usize)),
    }
}

#[cfg(test)]
mod tests {
    use super::float_repr;

    #[test]
    fn floats_are_written_as_python_writes_them() {
        let written_by_python = "0.0 -0.0 1.0 0.1 -2.5 100.0 0.0001 1e-05 1.5e-07 1e+16 5e-324 \
            9999999999999998.0 1.7976931348623157e+308 inf -inf nan 562949953421312.2 123456.789";
        for text in written_by_python.split(' ') {
            assert_eq!(float_repr(text.parse().unwrap()), text);
        }
    }
}
