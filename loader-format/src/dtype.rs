//! Element types, and conversions that never change a value by more than a float's rounding.

use std::fmt;

use half::{bf16, f16};
use loader_base::{Error, Kind, Result, cpu, error};
use serde::{Deserialize, Serialize};

/// Named as numpy names them. Elements are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    Bool,
    Uint8,
    Int8,
    Uint16,
    Int16,
    Uint32,
    Int32,
    Uint64,
    Int64,
    Float16,
    Float32,
    Float64,
    Bfloat16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Int(i128),
    Float(f64),
}

impl Scalar {
    pub fn parse(text: &str) -> Option<Self> {
        text.parse().map(Self::Int).or_else(|_| text.parse().map(Self::Float)).ok()
    }

    fn whole(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value),
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        }
    }

    fn real(self) -> f64 {
        match self {
            Self::Int(value) => i64::try_from(value).map_or_else(|_| value as f64, |value| value as f64),
            Self::Float(value) => value,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

trait Element {
    const SIZE: usize;
    fn read(bytes: &[u8]) -> Scalar;
    /// Stores a value, or returns `None` if it does not fit.
    fn write(value: Scalar, out: &mut [u8]) -> Option<()>;
}

macro_rules! element {
    ($($kind:ty),+: $read:expr, $write:expr) => {$(
        impl Element for $kind {
            const SIZE: usize = size_of::<Self>();

            #[inline]
            fn read(bytes: &[u8]) -> Scalar {
                $read(Self::from_le_bytes(crate::array(bytes, 0)).into())
            }

            #[inline]
            fn write(value: Scalar, out: &mut [u8]) -> Option<()> {
                $write(value).map(|value: Self| out.copy_from_slice(&value.to_le_bytes()))
            }
        }
    )+};
}

/// Rounds a value, or returns `None` if a finite number would become infinite.
fn rounded<T: Copy + Into<f64>>(value: Scalar, round: fn(f64) -> T) -> Option<T> {
    Some(round(value.real())).filter(|&it| it.into().is_finite() || !value.real().is_finite())
}

element!(u8, i8, u16, i16, u32, i32, u64, i64: Scalar::Int, |value: Scalar| value.whole().and_then(|whole| whole.try_into().ok()));
element!(f16: Scalar::Float, |value| rounded(value, f16::from_f64));
element!(bf16: Scalar::Float, |value| rounded(value, bf16::from_f64));
element!(f32: Scalar::Float, |value| rounded(value, |real| real as f32));
element!(f64: Scalar::Float, |value: Scalar| Some(value.real()));

impl Element for bool {
    const SIZE: usize = 1;

    fn read(bytes: &[u8]) -> Scalar {
        Scalar::Int((bytes[0] != 0).into())
    }

    fn write(value: Scalar, out: &mut [u8]) -> Option<()> {
        value.whole().filter(|whole| matches!(whole, 0 | 1)).map(|whole| out[0] = whole as u8)
    }
}

/// Evaluates `$body` with `$T` as the element type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T, $body, Bool bool, Uint8 u8, Int8 i8, Uint16 u16, Int16 i16, Uint32 u32, Int32 i32,
            Uint64 u64, Int64 i64, Float16 f16, Float32 f32, Float64 f64, Bfloat16 bf16)
    };
    ($dtype:expr, $T:ident, $body:expr, $($name:ident $kind:ty),+) => {
        match $dtype {
            $(Dtype::$name => {
                type $T = $kind;
                $body
            })+
        }
    };
}

impl Dtype {
    pub const ALL: [Self; 13] = {
        use Dtype::*;
        [Bool, Uint8, Int8, Uint16, Int16, Uint32, Int32, Uint64, Int64, Float16, Float32, Float64, Bfloat16]
    };

    #[inline]
    pub fn size(self) -> usize {
        with_element!(self, T => T::SIZE)
    }

    /// Returns the type that numpy writes as `f4` or `u1`.
    pub fn from_code(code: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.code() == code)
    }

    /// Returns numpy's code for the type. numpy has no bfloat16 of its own, and that of ml_dtypes and JAX is saved as two
    /// opaque bytes.
    pub fn code(self) -> &'static str {
        ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "V2"][self as usize]
    }

    fn does_not_fit(self, value: Scalar) -> Error {
        error!(Sample, "{value} cannot be held as {self}")
    }

    pub fn write(self, value: Scalar, out: &mut [u8]) -> Result<()> {
        with_element!(self, T => T::write(value, out)).ok_or_else(|| self.does_not_fit(value))
    }

    /// Checks that a caller's number fits.
    pub fn check(self, text: &str) -> Result<()> {
        let value = Scalar::parse(text).ok_or_else(|| error!(Usage, "{text:?} is not a number"))?;
        self.write(value, &mut [0; 8][..self.size()])
            .map_err(|error| Error::new(Kind::Usage, error.to_string()))
    }

    pub fn fill(self, value: Scalar, out: &mut [u8]) -> Result<()> {
        with_element!(self, T => out.chunks_exact_mut(T::SIZE).try_for_each(|out| T::write(value, out)))
            .ok_or_else(|| self.does_not_fit(value))
    }

    /// Writes the elements of `bytes` as `to`.
    pub fn convert(self, bytes: &[u8], to: Self, out: &mut [u8]) -> Result<()> {
        fn each<A: Element, B: Element>(bytes: &[u8], out: &mut [u8]) -> Result<(), Scalar> {
            let mut pairs = bytes.chunks_exact(A::SIZE).map(A::read).zip(out.chunks_exact_mut(B::SIZE));
            pairs.try_for_each(|(value, out)| B::write(value, out).ok_or(value))
        }
        if self == to && self != Self::Bool {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        // These are the conversions that tokens need, so they have fast paths.
        match (self, to) {
            (Self::Uint16, Self::Int64) => widen(bytes, out, u16::from_le_bytes),
            (Self::Uint32, Self::Int64) => widen(bytes, out, u32::from_le_bytes),
            (Self::Int32, Self::Int64) => widen(bytes, out, i32::from_le_bytes),
            _ => with_element!(self, A => with_element!(to, B => each::<A, B>(bytes, out)))
                .map_err(|value| to.does_not_fit(value))?,
        }
        Ok(())
    }
}

fn widen<const SIZE: usize, T: Into<i64>>(bytes: &[u8], out: &mut [u8], read: impl Fn([u8; SIZE]) -> T) {
    let pairs = out.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0);
    cpu::vectorised(|| pairs.for_each(|(out, &element)| *out = read(element).into().to_le_bytes()));
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
