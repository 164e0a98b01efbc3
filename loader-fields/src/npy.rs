//! The elements of a `.npy` member.

use std::borrow::Cow;

use loader_base::{Result, ensure};
use loader_core::codec::ArrayType;
use loader_format::npy::{Header, damaged};

const MAX_AXES: usize = 32;
const MAX_BYTES: usize = 1 << 41;

/// Little-endian elements in C order.
pub struct Elements<'a> {
    pub array: ArrayType,
    pub data: Cow<'a, [u8]>,
}

/// Returns the type of an array whose header is followed by so many bytes.
pub fn array_type(header: &Header, bytes: usize) -> Result<ArrayType> {
    let array = ArrayType { dtype: header.dtype()?, shape: header.shape()? };
    // An empty array may claim any other sides, so their product is bounded too.
    let extent = array.shape.iter().try_fold(array.dtype.size(), |size, &side| size.checked_mul(side.max(1)));
    if extent.is_none_or(|bytes| bytes >= MAX_BYTES) || array.shape.len() > MAX_AXES {
        return Err(damaged());
    }
    ensure!(array.bytes() == bytes, Sample, "its shape needs {} bytes, but it has {bytes}", array.bytes());
    Ok(array)
}

pub fn read(bytes: &[u8]) -> Result<Elements<'_>> {
    let (header, data) = Header::split(bytes)?;
    let array = array_type(&header, data.len())?;
    let mut data = Cow::Borrowed(data);
    if header.descr()?.starts_with('>') {
        data.to_mut().chunks_exact_mut(array.dtype.size()).for_each(<[u8]>::reverse);
    }
    if header.is_in_fortran_order()? && array.shape.len() > 1 {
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
