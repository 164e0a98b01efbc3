//! Reads numpy's `.npy`. The header is a Python literal, which is searched and never evaluated.

use std::borrow::Cow;

use crate::codec::{ArrayType, Dtype};
use crate::format::array;
use crate::{Error, Result, ensure, error, text};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// Where the header begins in version 1, and in later ones, whose length takes four bytes.
const SHORT_PREFIX: usize = 10;
const LONG_PREFIX: usize = 12;
const MAX_AXES: usize = 32;
const MAX_BYTES: usize = 1 << 41;

/// Little-endian elements in C order.
pub struct Elements<'a> {
    pub array: ArrayType,
    pub data: Cow<'a, [u8]>,
}

struct Header(String);

fn damaged() -> Error {
    error!(Sample, "its .npy header is damaged")
}

impl Header {
    /// The header, and the bytes after it.
    fn split(bytes: &[u8]) -> Result<(Self, &[u8])> {
        ensure!(
            bytes.len() >= LONG_PREFIX && bytes.starts_with(MAGIC),
            Sample,
            "it is not a .npy file; for bare elements, give raw_dtype="
        );
        let (start, length) = match bytes[MAGIC.len()] {
            1 => (SHORT_PREFIX, u16::from_le_bytes(array(bytes, 8)).into()),
            _ => (LONG_PREFIX, u32::from_le_bytes(array(bytes, 8)) as usize),
        };
        let (header, data) = bytes[start..].split_at_checked(length).ok_or_else(damaged)?;
        Ok((Self(text::name(header).replace('"', "'")), data))
    }

    /// The text from a key's value on.
    fn value(&self, key: &str) -> Result<&str> {
        let after_key = self.0.split_once(key).ok_or_else(damaged)?.1;
        Ok(after_key.trim_start().strip_prefix(':').ok_or_else(damaged)?.trim_start())
    }

    /// Such as `<f4`.
    fn descr(&self) -> Result<&str> {
        Ok(self.value("'descr'")?.trim_start_matches('\'').split('\'').next().unwrap_or_default())
    }

    fn dtype(&self) -> Result<Dtype> {
        let descr = self.descr()?;
        Dtype::from_code(descr.trim_start_matches(['<', '>', '|', '='])).ok_or_else(|| match descr {
            "|O" => error!(Sample, "it holds pickled objects, which are never loaded; save it as numbers"),
            _ => error!(Sample, "its elements are not plain numbers; read it with Bytes and numpy.load"),
        })
    }

    fn shape(&self) -> Result<Vec<usize>> {
        let tuple = self.value("'shape'")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        let sides = tuple.ok_or_else(damaged)?.0.split(',').map(|side| side.trim().trim_end_matches('L'));
        sides.filter(|side| !side.is_empty()).map(|side| side.parse().map_err(|_| damaged())).collect()
    }
}

pub fn read(bytes: &[u8]) -> Result<Elements<'_>> {
    let (header, data) = Header::split(bytes)?;
    let array = ArrayType { dtype: header.dtype()?, shape: header.shape()? };
    // An empty array may claim any other sides, so their product is bounded too.
    let extent = array.shape.iter().try_fold(array.dtype.size(), |size, &side| size.checked_mul(side.max(1)));
    if extent.is_none_or(|bytes| bytes >= MAX_BYTES) || array.shape.len() > MAX_AXES {
        return Err(damaged());
    }
    ensure!(
        array.bytes() == data.len(),
        Sample,
        "its shape needs {} bytes, but it has {}",
        array.bytes(),
        data.len()
    );

    let mut data = Cow::Borrowed(data);
    if header.descr()?.starts_with('>') {
        data.to_mut().chunks_exact_mut(array.dtype.size()).for_each(<[u8]>::reverse);
    }
    if header.value("'fortran_order'")?.starts_with("True") && array.shape.len() > 1 {
        data = from_fortran_order(&data, &array).into();
    }
    Ok(Elements { array, data })
}

fn from_fortran_order(data: &[u8], array: &ArrayType) -> Vec<u8> {
    let size = array.dtype.size();
    let stored_place = |mut index: usize| {
        let mut place = 0;
        for side in array.shape.iter().rev() {
            place = place * side + index % side;
            index /= side;
        }
        place
    };
    (0..data.len() / size).flat_map(|index| &data[stored_place(index) * size..][..size]).copied().collect()
}
