//! TIFFs with a palette, which the `tiff` crate refuses. Declared grey, they decode to their indices.

const PHOTOMETRIC: usize = 262;
const COLOUR_MAP: usize = 320;
const PALETTE: usize = 3;

/// The file with its palette ignored, and that palette's colours, if it has one of 256.
pub fn without_palette(data: &[u8]) -> Option<(Vec<u8>, Vec<[u8; 3]>)> {
    let is_big_endian = match data.first_chunk()? {
        b"MM\0*" => true,
        b"II*\0" => false,
        _ => return None,
    };
    let number = |at: usize, length: usize| {
        let (bytes, join) =
            (data.get(at..at + length)?.iter(), |value, &byte| value << 8 | usize::from(byte));
        Some(if is_big_endian { bytes.fold(0, join) } else { bytes.rev().fold(0, join) })
    };
    // Each entry of the first directory is a tag, a type, a count, and a value or its offset.
    let directory = number(4, 4)?;
    let entry = |tag| {
        (0..number(directory, 2)?).map(|at| directory + 2 + 12 * at).find(|&at| number(at, 2) == Some(tag))
    };
    let photometric = entry(PHOTOMETRIC).map(|at| at + 8).filter(|&at| number(at, 2) == Some(PALETTE))?;
    let map = number(entry(COLOUR_MAP).filter(|&at| number(at + 4, 4) == Some(3 * 256))? + 8, 4)?;
    let level = |at: usize| Some((number(map + 2 * at, 2)? >> 8) as u8);
    let colours =
        (0..256).map(|at| Some([level(at)?, level(256 + at)?, level(512 + at)?])).collect::<Option<_>>()?;
    let mut grey = data.to_vec();
    grey[photometric + usize::from(is_big_endian)] = 1;
    Some((grey, colours))
}
