//! Writes numpy's `.npy`.

/// The magic string, version 1.0, and the two bytes of the header's length.
const PREFIX_BYTES: usize = 10;
const ALIGNMENT: usize = 64;

/// An array of little-endian `elements` in C order, whose type numpy writes as `code`, such as `f4`.
pub fn encode(code: &str, shape: &[usize], elements: &[u8]) -> Vec<u8> {
    let sides: String = shape.iter().map(|side| format!("{side},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sides})}}");
    let length = (PREFIX_BYTES + header.len() + 1).next_multiple_of(ALIGNMENT) - PREFIX_BYTES;
    let header = format!("{header:<width$}\n", width = length - 1);
    [b"\x93NUMPY\x01\0", &(length as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}
