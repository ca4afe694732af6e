//! torch's dtypes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Float,
    Integer,
    Bool,
    Complex,
    Bits,
    Quantized,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $width:literal $kind:ident $($storage:literal)?;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`torch.", $name, "`")] $variant,)*
        }

        impl DType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// torch's name for it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The bytes in one stored element.
            pub fn width(self) -> usize {
                match self { $(Self::$variant => $width,)* }
            }

            pub(crate) fn kind(self) -> Kind {
                match self { $(Self::$variant => Kind::$kind,)* }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            /// The dtype of `torch.<Name>Storage`, given the name in lower case.
            pub(crate) fn from_class(name: &str) -> Option<Self> {
                match name {
                    $($($storage => Some(Self::$variant),)?)*
                    "untyped" | "_untyped" => Some(Self::UInt8),
                    _ => Self::from_name(name),
                }
            }
        }
    };
}

dtypes! {
    Float64 "float64" 8 Float "double";
    Float32 "float32" 4 Float "float";
    Float16 "float16" 2 Float "half";
    BFloat16 "bfloat16" 2 Float;
    Float8E4M3Fn "float8_e4m3fn" 1 Float;
    Float8E5M2 "float8_e5m2" 1 Float;
    Float8E4M3FnUz "float8_e4m3fnuz" 1 Float;
    Float8E5M2FnUz "float8_e5m2fnuz" 1 Float;
    Float8E8M0FnU "float8_e8m0fnu" 1 Float;
    Int64 "int64" 8 Integer "long";
    Int32 "int32" 4 Integer "int";
    Int16 "int16" 2 Integer "short";
    Int8 "int8" 1 Integer "char";
    UInt64 "uint64" 8 Integer;
    UInt32 "uint32" 4 Integer;
    UInt16 "uint16" 2 Integer;
    UInt8 "uint8" 1 Integer "byte";
    Bool "bool" 1 Bool;
    Complex128 "complex128" 16 Complex "complexdouble";
    Complex64 "complex64" 8 Complex "complexfloat";
    Complex32 "complex32" 4 Complex "complexhalf";
    Float4E2M1FnX2 "float4_e2m1fn_x2" 1 Bits;
    Bits8 "bits8" 1 Bits;
    Bits1x8 "bits1x8" 1 Bits;
    Bits2x4 "bits2x4" 1 Bits;
    Bits4x2 "bits4x2" 1 Bits;
    Bits16 "bits16" 2 Bits;
    QInt8 "qint8" 1 Quantized;
    QUInt8 "quint8" 1 Quantized;
    QInt32 "qint32" 4 Quantized;
    QUInt4x2 "quint4x2" 1 Quantized;
    QUInt2x4 "quint2x4" 1 Quantized;
}

impl DType {
    /// The integers that a quantized dtype stores. Any other dtype is itself.
    pub(crate) fn unquantized(self) -> Self {
        match self {
            Self::QInt8 => Self::Int8,
            Self::QInt32 => Self::Int32,
            Self::QUInt8 | Self::QUInt4x2 | Self::QUInt2x4 => Self::UInt8,
            other => other,
        }
    }

    /// Values in each stored element.
    pub(crate) fn packing(self) -> u64 {
        match self {
            Self::QUInt4x2 => 2,
            Self::QUInt2x4 => 4,
            _ => 1,
        }
    }

    /// The bytes that change order together: a complex number has two such parts.
    pub(crate) fn component_width(self) -> usize {
        if self.kind() == Kind::Complex { self.width() / 2 } else { self.width() }
    }
}
