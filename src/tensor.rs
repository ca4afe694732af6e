//! Where a tensor's bytes are, and what they mean.

use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{corrupt, unsupported};
use crate::pickle::Value;
use crate::{DType, Error, Result};

/// NumPy's own limit.
pub(crate) const MAX_AXES: usize = 64;
/// NumPy refuses even an empty array if its other axes, in bytes, overflow.
const LARGEST_EMPTY: i64 = 1 << 58;

pub(crate) type Dims = SmallVec<[i64; 2]>;

/// The start of some elements within a record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub record: u32,
    pub dtype: DType,
    pub big_endian: bool,
    /// In bytes.
    pub offset: u64,
}

/// Elements that are known to lie within a record. The strides count elements.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub place: Place,
    pub shape: Dims,
    pub strides: Dims,
}

/// Why a tensor cannot be read.
#[derive(Clone, Debug)]
pub(crate) enum Problem {
    Corrupt(String),
    Unsupported(String),
    /// A meta or uninitialized tensor.
    Valueless(&'static str),
}

impl Problem {
    /// An error that concerns only one tensor becomes its problem. Any other is passed on.
    pub fn of(error: Error) -> Result<Box<Self>> {
        match error {
            Error::Corrupt(text) => Ok(Box::new(Self::Corrupt(text))),
            Error::Unsupported(text) => Ok(Box::new(Self::Unsupported(text))),
            other => Err(other),
        }
    }

    pub fn error(&self) -> Error {
        match self {
            Self::Corrupt(text) => corrupt!("{text}"),
            Self::Unsupported(text) => unsupported!("{text}"),
            Self::Valueless(text) => unsupported!("{text}"),
        }
    }
}

/// How a tensor's values follow from its elements, where they are not simply those.
#[derive(Clone, Debug)]
pub(crate) enum Encoding {
    PerTensor { scale: f64, zero_point: i64 },
    PerChannel { scales: View, zero_points: View, axis: i64 },
    Nested { sizes: View, strides: View, offsets: View },
    Jagged { offsets: View, lengths: Option<View>, axis: i64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Device {
    Cpu,
    Meta,
    Named(Value),
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// `None` if it is too damaged to declare one.
    pub dtype: Option<DType>,
    pub shape: Dims,
    pub strides: Dims,
    pub device: Device,
    pub place: Result<Place, Box<Problem>>,
    pub encoding: Option<Box<Encoding>>,
    pub conjugate: bool,
    pub negative: bool,
    /// It is a whole storage, of which other tensors can be views.
    pub is_storage: bool,
}

impl Tensor {
    #[inline]
    pub fn new(
        dtype: DType,
        shape: Dims,
        strides: Dims,
        place: Result<Place, Box<Problem>>,
    ) -> Self {
        let (dtype, device, encoding) = (Some(dtype), Device::Cpu, None);
        let (conjugate, negative, is_storage) = (false, false, false);
        Self { dtype, shape, strides, device, place, encoding, conjugate, negative, is_storage }
    }

    /// A tensor of which nothing is known but its problem.
    pub fn broken(problem: Box<Problem>) -> Self {
        Self { dtype: None, ..Self::new(DType::UInt8, Dims::new(), Dims::new(), Err(problem)) }
    }

    /// Its place, if its stored elements are its values.
    pub fn plain(&self) -> Option<Place> {
        let place = *self.place.as_ref().ok()?;
        let altered = self.conjugate || self.negative || self.encoding.is_some();
        (!altered && self.dtype == Some(place.dtype)).then_some(place)
    }

    pub fn is_ragged(&self) -> bool {
        matches!(self.encoding.as_deref(), Some(Encoding::Nested { .. } | Encoding::Jagged { .. }))
    }

    /// Its stored elements, which for a packed tensor are a flat run of bytes.
    pub fn view(&self) -> Option<View> {
        let place = *self.place.as_ref().ok()?;
        let packing = self.dtype?.packing();
        Some(if packing > 1 && self.encoding.is_some() && !self.is_ragged() {
            let bytes = elements(&self.shape).div_ceil(packing) as i64;
            View { place, shape: Dims::from_slice(&[bytes]), strides: Dims::from_slice(&[1]) }
        } else {
            View { place, shape: self.shape.clone(), strides: self.strides.clone() }
        })
    }
}

pub(crate) fn elements(shape: &[i64]) -> u64 {
    shape.iter().fold(1, |count: u64, &length| count.saturating_mul(length as u64))
}

/// The strides of a C-contiguous tensor.
pub(crate) fn row_major(shape: &[i64]) -> Dims {
    let mut strides = Dims::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

/// The elements from a view's first to its last, inclusive. It saturates.
pub(crate) fn reach(shape: &[i64], strides: &[i64]) -> u64 {
    if shape.contains(&0) {
        return 0;
    }
    shape.iter().zip(strides).fold(1, |reach: u64, (&length, &stride)| {
        reach.saturating_add((length as u64 - 1).saturating_mul(stride as u64))
    })
}

/// The bytes that a view's elements lie in, given where its first is. Strides may be negative.
/// `None` if it has no elements, or any that no offset reaches.
#[inline]
pub(crate) fn span(
    offset: i64,
    shape: &[i64],
    strides: &[i64],
    width: usize,
) -> Option<Range<u64>> {
    let (mut low, mut high) = (offset, offset.checked_add(width as i64)?);
    for (&length, &stride) in shape.iter().zip(strides) {
        let steps = (length > 0).then(|| length - 1)?.checked_mul(stride)?;
        let end = if steps < 0 { &mut low } else { &mut high };
        *end = end.checked_add(steps.checked_mul(width as i64)?)?;
    }
    (shape.len() == strides.len()).then_some(low.try_into().ok()?..high as u64)
}

#[inline]
pub(crate) fn check_axes(count: usize) -> Result<()> {
    if count > MAX_AXES {
        return Err(unsupported!("it has {count} axes, and NumPy allows {MAX_AXES}"));
    }
    Ok(())
}

/// Refuse a shape and strides that no tensor can have.
pub(crate) fn check_shape(shape: &[i64], strides: &[i64]) -> Result<()> {
    check_axes(shape.len())?;
    if shape.len() != strides.len() {
        return Err(corrupt!("it has {} sizes but {} strides", shape.len(), strides.len()));
    }
    if shape.iter().any(|&length| length < 0) {
        return Err(corrupt!("its shape {shape:?} has a negative size"));
    }
    let most = if shape.contains(&0) { LARGEST_EMPTY } else { i64::MAX };
    let product = shape.iter().try_fold(1_i64, |product, &n| product.checked_mul(n.max(1)));
    if product.is_none_or(|product| product > most) {
        return Err(corrupt!("its shape {shape:?} is impossibly large"));
    }
    Ok(())
}

impl Place {
    /// The place `offset` elements into these `held` bytes, if a view there lies wholly inside.
    pub fn checked(
        self,
        held: u64,
        dtype: DType,
        offset: i64,
        shape: &[i64],
        strides: &[i64],
    ) -> Result<Self> {
        let dtype = dtype.unquantized();
        if shape.contains(&0) {
            return Ok(Self { dtype, offset: 0, ..self });
        }
        if offset < 0 || shape.iter().zip(strides).any(|(&n, &stride)| stride < 0 && n > 1) {
            return Err(corrupt!("it has a negative offset or stride"));
        }
        let width = dtype.width() as u64;
        if reach(shape, strides).saturating_add(offset as u64).saturating_mul(width) > held {
            return Err(corrupt!(
                "its view reaches past the end of its storage, which has {held} bytes"
            ));
        }
        Ok(Self { dtype, offset: self.offset + offset as u64 * width, ..self })
    }
}
