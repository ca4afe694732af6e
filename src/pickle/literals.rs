//! Python's spellings of numbers and strings. Each parser gives `None` for a malformed one.

use num_bigint::BigInt;

/// Python's own limit, past which conversion takes too long.
const MOST_DIGITS: usize = 4300;

pub(super) fn integer(line: &[u8]) -> Option<BigInt> {
    let digits = if let [b'+' | b'-', rest @ ..] = line { rest } else { line };
    let valid = (1..=MOST_DIGITS).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    valid.then(|| BigInt::parse_bytes(line, 10))?
}

pub(super) fn float(line: &[u8]) -> Option<f64> {
    std::str::from_utf8(line).ok()?.parse().ok()
}

/// Whether bytes are UTF-8, allowing the surrogates that Python's strings can hold.
#[inline]
pub(super) fn is_text(mut bytes: &[u8]) -> bool {
    if bytes.is_ascii() {
        return true;
    }
    while let Err(error) = std::str::from_utf8(bytes) {
        match &bytes[error.valid_up_to()..] {
            [0xED, 0xA0..=0xBF, 0x80..=0xBF, rest @ ..] => bytes = rest,
            _ => return false,
        }
    }
    true
}

/// The code points of valid text.
pub(crate) fn code_points(text: &[u8]) -> impl Iterator<Item = u32> {
    let mut bytes = text.iter().copied();
    std::iter::from_fn(move || {
        let first = bytes.next()?;
        let ones = first.leading_ones();
        let following = bytes.by_ref().take(ones.saturating_sub(1) as usize);
        Some(following.fold(u32::from(first) & (0x7F >> ones), |code, byte| {
            (code << 6) | u32::from(byte & 0x3F)
        }))
    })
}

fn push_code_point(text: &mut Vec<u8>, code: u32) -> Option<()> {
    let tail = |shift: u32| 0x80 | ((code >> shift) & 0x3F) as u8;
    match code {
        0xD800..=0xDFFF => text.extend([0xED, tail(6), tail(0)]),
        _ => text.extend(char::from_u32(code)?.encode_utf8(&mut [0; 4]).bytes()),
    }
    Some(())
}

fn hexadecimal(rest: &mut &[u8], count: usize) -> Option<u32> {
    let digits = rest.split_off(..count)?;
    digits.iter().try_fold(0, |value, &digit| Some((value << 4) | char::from(digit).to_digit(16)?))
}

/// Latin-1 with `\uXXXX` and `\UXXXXXXXX` escapes.
pub(super) fn raw_unicode(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        let code = match (byte == b'\\').then(|| rest.split_off_first()).flatten() {
            Some(b'u') => hexadecimal(&mut rest, 4)?,
            Some(b'U') => hexadecimal(&mut rest, 8)?,
            Some(&other) => {
                text.push(b'\\');
                other.into()
            }
            None => byte.into(),
        };
        push_code_point(&mut text, code)?;
    }
    Some(text)
}

/// The `repr` of a Python 2 string.
pub(super) fn quoted(line: &[u8]) -> Option<Vec<u8>> {
    let ([b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"']) = line else { return None };
    let (mut rest, mut bytes) = (inner, Vec::new());
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'\\' {
            bytes.push(byte);
            continue;
        }
        let octal = rest.iter().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
        if octal > 0 {
            let digits = rest.split_off(..octal)?;
            bytes.push(digits.iter().fold(0, |value, digit| (value << 3) | (digit - b'0')));
            continue;
        }
        let escape = *rest.split_off_first()?;
        match b"\\'\"abfnrtv".iter().position(|&known| known == escape) {
            Some(index) => bytes.push(b"\\'\"\x07\x08\x0C\n\r\t\x0B"[index]),
            None if escape == b'x' => bytes.push(hexadecimal(&mut rest, 2)? as u8),
            None => bytes.extend([b'\\', escape]),
        }
    }
    Some(bytes)
}
