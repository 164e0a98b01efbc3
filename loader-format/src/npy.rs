//! The header of numpy's `.npy`. It is a Python literal, which is searched and never evaluated.

use loader_base::{Error, Result, ensure, error, text};

use super::{Dtype, array};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// Where the header begins in version 1, and in later ones, whose length takes four bytes.
const SHORT_PREFIX: usize = 10;
const LONG_PREFIX: usize = 12;
const ALIGNMENT: usize = 64;

pub struct Header(String);

pub fn damaged() -> Error {
    error!(Sample, "its .npy header is damaged")
}

impl Header {
    /// Returns the header, and the bytes after it.
    pub fn split(bytes: &[u8]) -> Result<(Self, &[u8])> {
        ensure!(!bytes.is_empty(), Sample, "it is empty, and a .npy file has at least a header");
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

    /// Returns the text from a key's value on.
    fn value(&self, key: &str) -> Result<&str> {
        let after_key = self.0.split_once(key).ok_or_else(damaged)?.1;
        Ok(after_key.trim_start().strip_prefix(':').ok_or_else(damaged)?.trim_start())
    }

    /// Returns the type of the elements, whatever their byte order.
    pub fn dtype(&self) -> Result<Dtype> {
        let descr = self.descr()?;
        Dtype::from_code(descr.trim_start_matches(['<', '>', '|', '='])).ok_or_else(|| match descr {
            "|O" => error!(Sample, "it holds pickled objects, which are never loaded; save it as numbers"),
            _ => error!(Sample, "its elements are not plain numbers; read it with Bytes and numpy.load"),
        })
    }

    /// Returns numpy's description of the type, such as `<f4`.
    pub fn descr(&self) -> Result<&str> {
        Ok(self.value("'descr'")?.trim_start_matches('\'').split('\'').next().unwrap_or_default())
    }

    pub fn is_in_fortran_order(&self) -> Result<bool> {
        Ok(self.value("'fortran_order'")?.starts_with("True"))
    }

    /// Returns whether its elements are little-endian and in C order.
    pub fn is_stored_plainly(&self) -> bool {
        self.descr().is_ok_and(|descr| !descr.starts_with('>'))
            && matches!(self.is_in_fortran_order(), Ok(false))
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        let tuple = self.value("'shape'")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        let sides = tuple.ok_or_else(damaged)?.0.split(',').map(|side| side.trim().trim_end_matches('L'));
        sides.filter(|side| !side.is_empty()).map(|side| side.parse().map_err(|_| damaged())).collect()
    }
}

/// What the header of an array with one axis says.
#[derive(Clone, Copy)]
pub struct Vector {
    pub dtype: Dtype,
    pub length: u64,
    /// Where its elements begin in the file.
    pub start: u64,
}

impl Vector {
    /// Parses the header from `head`, which is the start of a file of `size` bytes.
    pub fn parse(head: &[u8], size: u64) -> Result<Self> {
        let (header, after) = Header::split(head)?;
        let shape = header.shape()?;
        let &[length] = &shape[..] else {
            return Err(error!(Sample, "its shape is {shape:?}; save it with one axis, as by array.ravel()"));
        };
        let descr = header.descr()?;
        let dtype = header.dtype().ok().filter(|_| !descr.starts_with('>'));
        let dtype =
            dtype.ok_or_else(|| error!(Sample, "its type is {descr:?}; save it as little-endian numbers"))?;
        let vector = Self { dtype, length: length as u64, start: (head.len() - after.len()) as u64 };
        let (needed, present) = (vector.length.saturating_mul(dtype.size() as u64), size - vector.start);
        ensure!(needed == present, Sample, "its shape needs {needed} bytes, but it has {present}");
        Ok(vector)
    }
}

/// Returns the elements of a whole file of lengths, which must be whole numbers and not negative.
pub fn lengths(file: &[u8]) -> Result<Vec<u64>> {
    let Vector { dtype, length, start } = Vector::parse(file, file.len() as u64)?;
    ensure!(dtype.code().starts_with(['i', 'u']), Sample, "it does not hold whole numbers; save it as int64");
    let mut lengths = vec![0u64; length as usize];
    let converted =
        dtype.convert(&file[start as usize..], Dtype::Uint64, bytemuck::cast_slice_mut(&mut lengths));
    converted.map(|()| lengths).map_err(|_| error!(Sample, "it holds a negative length"))
}

/// Returns the length of the first axis, given at least the header.
pub fn first_axis(bytes: &[u8]) -> Option<i64> {
    Header::split(bytes).ok()?.0.shape().ok()?.first().copied()?.try_into().ok()
}

/// Encodes an array of little-endian `elements` in C order, whose type numpy writes as `code`, such as `f4`.
pub fn encode(code: &str, shape: &[usize], elements: &[u8]) -> Vec<u8> {
    let sides: String = shape.iter().map(|side| format!("{side},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sides})}}");
    let length = (SHORT_PREFIX + header.len() + 1).next_multiple_of(ALIGNMENT) - SHORT_PREFIX;
    let header = format!("{header:<width$}\n", width = length - 1);
    [b"\x93NUMPY\x01\0", &(length as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}
