//! The header of numpy's `.npy`. It is a Python literal, which is searched and never evaluated.

use loader_base::{Error, Result, ensure, error, text};

use super::array;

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
    /// The header, and the bytes after it.
    pub fn split(bytes: &[u8]) -> Result<(Self, &[u8])> {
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
    pub fn descr(&self) -> Result<&str> {
        Ok(self.value("'descr'")?.trim_start_matches('\'').split('\'').next().unwrap_or_default())
    }

    pub fn is_in_fortran_order(&self) -> Result<bool> {
        Ok(self.value("'fortran_order'")?.starts_with("True"))
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        let tuple = self.value("'shape'")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        let sides = tuple.ok_or_else(damaged)?.0.split(',').map(|side| side.trim().trim_end_matches('L'));
        sides.filter(|side| !side.is_empty()).map(|side| side.parse().map_err(|_| damaged())).collect()
    }
}

/// The length of the first axis, given at least the header.
pub fn first_axis(bytes: &[u8]) -> Option<i64> {
    Header::split(bytes).ok()?.0.shape().ok()?.first().copied()?.try_into().ok()
}

/// An array of little-endian `elements` in C order, whose type numpy writes as `code`, such as `f4`.
pub fn encode(code: &str, shape: &[usize], elements: &[u8]) -> Vec<u8> {
    let sides: String = shape.iter().map(|side| format!("{side},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sides})}}");
    let length = (SHORT_PREFIX + header.len() + 1).next_multiple_of(ALIGNMENT) - SHORT_PREFIX;
    let header = format!("{header:<width$}\n", width = length - 1);
    [b"\x93NUMPY\x01\0", &(length as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}
