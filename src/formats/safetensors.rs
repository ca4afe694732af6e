//! safetensors: a length, a JSON header, then row-major data with no gaps.
//!
//! This takes only sound files whose header has the form that writers give it. JSON parsers differ
//! at the edges, so every other file is left to the package's general one to read or refuse.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use foldhash::HashSet;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::DType;
use crate::memory::{Growing, Watch, collected, probe};
use crate::tensor::{Dims, MAX_AXES, check_shape, elements};

/// One tensor, and where its bytes start and end in the data.
pub(crate) struct Entry<'a> {
    pub name: Cow<'a, str>,
    pub dtype: DType,
    pub shape: Dims,
    pub offsets: [u64; 2],
}

#[derive(Default)]
pub(crate) struct Header<'a> {
    pub entries: Vec<Entry<'a>>,
    pub metadata: Option<Vec<(String, String)>>,
}

/// The header with this text, if its tensors exactly fill data of this length.
pub(crate) fn header(text: &[u8], data: u64) -> Option<Header<'_>> {
    // The JSON parser copies strings in ways that cannot fail.
    probe(4 * text.len() as u64).ok()?;
    let Json::<Header>(header) = serde_json::from_str(std::str::from_utf8(text).ok()?).ok()?;
    let mut spans = collected(header.entries.iter().map(|entry| entry.offsets)).ok()?;
    spans.sort_unstable();
    // Each tensor must begin where the one before it ends.
    let reached = spans.iter().try_fold(0, |at, &[begin, end]| (begin == at).then_some(end));
    let names = header.entries.iter().map(|entry| &*entry.name);
    let keys = header.metadata.as_deref().unwrap_or_default().iter().map(|(key, _)| &**key);
    (reached == Some(data) && are_distinct(names) && are_distinct(keys)).then_some(header)
}

fn are_distinct<'a>(mut keys: impl ExactSizeIterator<Item = &'a str>) -> bool {
    let mut seen = HashSet::default();
    seen.try_reserve(keys.len()).is_ok() && keys.all(|key| seen.insert(key))
}

fn dtype_of_code(code: &str) -> Option<DType> {
    Some(match code {
        "F64" => DType::Float64,
        "F32" => DType::Float32,
        "F16" => DType::Float16,
        "BF16" => DType::BFloat16,
        "F8_E4M3" => DType::Float8E4M3Fn,
        "F8_E5M2" => DType::Float8E5M2,
        "F8_E4M3FNUZ" => DType::Float8E4M3FnUz,
        "F8_E5M2FNUZ" => DType::Float8E5M2FnUz,
        "F8_E8M0" => DType::Float8E8M0FnU,
        "F4" => DType::Float4E2M1FnX2,
        "I64" => DType::Int64,
        "I32" => DType::Int32,
        "I16" => DType::Int16,
        "I8" => DType::Int8,
        "U64" => DType::UInt64,
        "U32" => DType::UInt32,
        "U16" => DType::UInt16,
        "U8" => DType::UInt8,
        "BOOL" => DType::Bool,
        "C64" => DType::Complex64,
        _ => return None,
    })
}

impl Entry<'_> {
    /// An entry with no name yet, if its dtype, shape and offsets agree.
    fn checked(code: &str, mut shape: Dims, offsets: &[i64]) -> Option<Self> {
        let dtype = dtype_of_code(code)?;
        let &[begin, end] = offsets else { return None };
        if dtype == DType::Float4E2M1FnX2 {
            // torch counts pairs of values, and safetensors single ones.
            *shape.last_mut().filter(|last| **last % 2 == 0)? /= 2;
        }
        check_shape(&shape, &shape).ok()?;
        let size = elements(&shape).checked_mul(dtype.width() as u64)?;
        let name = Cow::default();
        let offsets = [begin as u64, end as u64];
        (u64::try_from(end - begin) == Ok(size)).then_some(Self { name, dtype, shape, offsets })
    }
}

/// A value that is made from one kind of JSON value, and refuses the others.
trait FromJson<'a>: Sized {
    fn from_text<E: Error>(_: Cow<'a, str>) -> Result<Self, E> {
        Err(unusual())
    }

    fn from_list<A: SeqAccess<'a>>(_: A) -> Result<Self, A::Error> {
        Err(unusual())
    }

    fn from_object<A: MapAccess<'a>>(_: A) -> Result<Self, A::Error> {
        Err(unusual())
    }
}

/// The error that leaves a header to the general parser. Its text is never shown.
fn unusual<E: Error>() -> E {
    E::custom("an unusual header")
}

/// Gives a `FromJson` to serde. Around a `PhantomData`, it is the visitor that makes one.
struct Json<T>(T);

impl<'a, T: FromJson<'a>> Deserialize<'a> for Json<T> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Json(PhantomData::<T>)).map(Json)
    }
}

impl<'a, T: FromJson<'a>> Visitor<'a> for Json<PhantomData<T>> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("part of a safetensors header")
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<T, E> {
        T::from_text(text.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text.to_owned().into())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, list: A) -> Result<T, A::Error> {
        T::from_list(list)
    }

    fn visit_map<A: MapAccess<'a>>(self, object: A) -> Result<T, A::Error> {
        T::from_object(object)
    }
}

impl<'a> FromJson<'a> for Cow<'a, str> {
    fn from_text<E: Error>(text: Self) -> Result<Self, E> {
        Ok(text)
    }
}

impl<'a> FromJson<'a> for Dims {
    fn from_list<A: SeqAccess<'a>>(mut list: A) -> Result<Self, A::Error> {
        let mut sizes = Self::new();
        while let Some(size) = list.next_element()? {
            if size < 0 || sizes.len() == MAX_AXES {
                return Err(unusual());
            }
            sizes.push(size);
        }
        Ok(sizes)
    }
}

impl<'a> FromJson<'a> for Vec<(String, String)> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        let watch = Watch::new();
        let mut entries = Vec::new();
        while let Some(entry) = object.next_entry()? {
            watch.check().and_then(|()| entries.try_push(entry)).map_err(|_| unusual())?;
        }
        Ok(entries)
    }
}

impl<'a> FromJson<'a> for Entry<'a> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        let mut dtype: Option<Json<Cow<str>>> = None;
        let mut shape: Option<Json<Dims>> = None;
        let mut offsets: Option<Json<Dims>> = None;
        while let Some(Json(key)) = object.next_key::<Json<Cow<str>>>()? {
            match &*key {
                "dtype" if dtype.is_none() => dtype = Some(object.next_value()?),
                "shape" if shape.is_none() => shape = Some(object.next_value()?),
                "data_offsets" if offsets.is_none() => offsets = Some(object.next_value()?),
                _ => return Err(unusual()),
            }
        }
        let (Some(Json(dtype)), Some(Json(shape)), Some(Json(offsets))) = (dtype, shape, offsets)
        else {
            return Err(unusual());
        };
        Self::checked(&dtype, shape, &offsets).ok_or_else(unusual)
    }
}

impl<'a> FromJson<'a> for Header<'a> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        let watch = Watch::new();
        let mut header = Self::default();
        while let Some(Json(name)) = object.next_key::<Json<Cow<str>>>()? {
            if name != "__metadata__" {
                watch.check().map_err(|_| unusual())?;
                header.entries.try_reserve(1).map_err(|_| unusual())?;
                header.entries.push(Entry { name, ..object.next_value::<Json<_>>()?.0 });
            } else if header.metadata.replace(object.next_value::<Json<_>>()?.0).is_some() {
                return Err(unusual());
            }
        }
        Ok(header)
    }
}
