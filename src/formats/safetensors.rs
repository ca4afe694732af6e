//! The JSON header of a safetensors file, in the form that its writers give it.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::tensor::{Dims, MAX_AXES};

/// One tensor, as the header declares it. Nothing is known but that no number is negative.
pub(crate) struct Entry<'a> {
    pub name: Cow<'a, str>,
    pub dtype: Cow<'a, str>,
    pub shape: Dims,
    pub offsets: [i64; 2],
}

/// Keys may repeat, among the entries and in the metadata.
#[derive(Default)]
pub(crate) struct Header<'a> {
    pub entries: Vec<Entry<'a>>,
    pub metadata: Option<Vec<(String, String)>>,
}

/// `None` if it has any other form, which is for a general parser to judge.
pub(crate) fn header(text: &[u8]) -> Option<Header<'_>> {
    serde_json::from_str(std::str::from_utf8(text).ok()?).ok().map(|Json(header)| header)
}

/// A value that is made from one kind of JSON value, and refuses the others.
trait Part<'a>: Sized {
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

fn unusual<E: Error>() -> E {
    E::custom("an unusual header")
}

struct Json<T>(T);

impl<'a, T: Part<'a>> Deserialize<'a> for Json<T> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Json(PhantomData::<T>)).map(Json)
    }
}

impl<'a, T: Part<'a>> Visitor<'a> for Json<PhantomData<T>> {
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

impl<'a> Part<'a> for Cow<'a, str> {
    fn from_text<E: Error>(text: Self) -> Result<Self, E> {
        Ok(text)
    }
}

impl<'a> Part<'a> for Dims {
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

impl<'a> Part<'a> for Vec<(String, String)> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| object.next_entry().transpose()).collect()
    }
}

impl<'a> Part<'a> for Entry<'a> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        let (mut dtype, mut shape, mut offsets) = (None, None, None::<Json<Dims>>);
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
        let offsets = offsets[..].try_into().map_err(|_| unusual())?;
        Ok(Self { name: Cow::default(), dtype, shape, offsets })
    }
}

impl<'a> Part<'a> for Header<'a> {
    fn from_object<A: MapAccess<'a>>(mut object: A) -> Result<Self, A::Error> {
        let mut header = Self::default();
        while let Some(Json(name)) = object.next_key::<Json<Cow<str>>>()? {
            if name != "__metadata__" {
                header.entries.try_reserve(1).map_err(|_| unusual())?;
                header.entries.push(Entry { name, ..object.next_value::<Json<_>>()?.0 });
            } else if header.metadata.replace(object.next_value::<Json<_>>()?.0).is_some() {
                return Err(unusual());
            }
        }
        Ok(header)
    }
}
