//! Finds the EXIF and the XMP in an image file.

use std::borrow::Cow;
use std::io::Read;
use std::iter;

use flate2::bufread::ZlibDecoder;
use memchr::memmem;

use super::array;

const EXIF_MARK: &[u8] = b"Exif\0\0";
const XMP_MARK: &[u8] = b"http://ns.adobe.com/xap/1.0/\0";
/// Only this much of a compressed text in a PNG is read. Pillow has the same limit.
const MAX_TEXT: u64 = 1 << 20;

/// The part of a file in which its metadata lies.
#[derive(Clone, Copy)]
pub(crate) enum Metadata<'a> {
    JpegSegments(&'a [u8]),
    PngChunks(&'a [u8]),
    WebpChunks(&'a [u8]),
    /// An AVIF stores both without compression, so searching the file finds them.
    Avif(&'a [u8]),
    /// A TIFF is its own EXIF, because EXIF has the form of a TIFF.
    Whole(&'a [u8]),
}

impl<'a> Metadata<'a> {
    pub fn of(file: &'a [u8]) -> Self {
        match file {
            [0xff, 0xd8, rest @ ..] => Self::JpegSegments(rest),
            [0x89, b'P', b'N', b'G', _, _, _, _, rest @ ..] => Self::PngChunks(rest),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', rest @ ..] => Self::WebpChunks(rest),
            _ if is_avif(file) => Self::Avif(file),
            _ => Self::Whole(file),
        }
    }

    /// Returns the EXIF, beginning with its TIFF header.
    pub fn exif(self) -> Option<Cow<'a, [u8]>> {
        let unmarked = |exif: &'a [u8]| exif.strip_prefix(EXIF_MARK).unwrap_or(exif).into();
        match self {
            Self::JpegSegments(rest) => jpeg_segment(rest, EXIF_MARK).map(Cow::from),
            Self::PngChunks(rest) => match png_chunks(rest).find(|(name, _)| name == b"eXIf") {
                Some((_, exif)) => Some(unmarked(exif)),
                None => image_magick_exif(rest).map(Cow::from),
            },
            Self::WebpChunks(rest) => webp_chunk(rest, b"EXIF").map(unmarked),
            Self::Avif(file) => memmem::find(file, EXIF_MARK).map(|start| unmarked(&file[start..])),
            Self::Whole(file) => Some(file.into()),
        }
    }

    pub fn xmp(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::JpegSegments(rest) => jpeg_segment(rest, XMP_MARK).map(Cow::from),
            Self::PngChunks(rest) => png_text(rest, b"XML:com.adobe.xmp\0"),
            Self::WebpChunks(rest) => webp_chunk(rest, b"XMP ").map(Cow::from),
            Self::Avif(file) => Some(file.into()),
            Self::Whole(_) => None,
        }
    }
}

/// Returns whether the first box names AVIF among its brands. HEIC files share the container, and some of the brands.
pub fn is_avif(data: &[u8]) -> bool {
    let Some(([length, [b'f', b't', b'y', b'p']], rest)) = data.as_chunks::<4>().0.split_first_chunk() else {
        return false;
    };
    let brands = (u32::from_be_bytes(*length) as usize / 4).saturating_sub(2);
    rest.iter().take(brands).any(|brand| matches!(brand, b"avif" | b"avis"))
}

/// Returns whether the boxes before an AVIF's data rotate or mirror it.
pub(crate) fn is_turned_by_container(avif: &[u8]) -> bool {
    let boxes = &avif[..memmem::find(avif, b"mdat").unwrap_or(avif.len())];
    boxes
        .windows(5)
        .any(|bytes| matches!(bytes, [b'i', b'r', b'o', b't', 1..=3] | [b'i', b'm', b'i', b'r', _]))
}

/// Returns what follows `mark` in the first APP1 segment that begins with it.
fn jpeg_segment<'a>(mut rest: &'a [u8], mark: &[u8]) -> Option<&'a [u8]> {
    const APP1: u8 = 0xe1;
    const SCAN: u8 = 0xda;
    loop {
        // Decoders pass over stray bytes between segments.
        let start = rest.windows(2).position(|pair| matches!(pair, [0xff, 0x01..=0xfe]))?;
        rest = &rest[start + 1..];
        let &[marker, high, low] = rest.first_chunk().filter(|start| start[0] != SCAN)?;
        let (segment, after) = rest[1..].split_at_checked(u16::from_be_bytes([high, low]).into())?;
        if let Some(body) = segment.get(2..)?.strip_prefix(mark).filter(|_| marker == APP1) {
            return Some(body);
        }
        rest = after;
    }
}

/// Takes a chunk's header, and gives its name, its length and its padding.
type ParseHeader = fn(&[u8; 8]) -> ([u8; 4], u32, usize);

/// Gives each chunk's name and body.
fn chunks(mut rest: &[u8], parse: ParseHeader) -> impl Iterator<Item = ([u8; 4], &[u8])> {
    iter::from_fn(move || {
        let (header, after) = rest.split_first_chunk()?;
        let (name, length, padding) = parse(header);
        let (body, after) = after.split_at_checked(length as usize)?;
        rest = after.get(padding..).unwrap_or_default();
        Some((name, body))
    })
}

fn webp_chunk<'a>(rest: &'a [u8], wanted: &[u8; 4]) -> Option<&'a [u8]> {
    let mut all = chunks(rest, |header| {
        let length = u32::from_le_bytes(array(header, 4));
        (array(header, 0), length, length as usize % 2)
    });
    all.find_map(|(name, body)| (name == *wanted).then_some(body))
}

fn png_chunks(rest: &[u8]) -> impl Iterator<Item = ([u8; 4], &[u8])> {
    chunks(rest, |header| (array(header, 4), u32::from_be_bytes(array(header, 0)), 4))
}

/// Returns the first text with this keyword, which is given with its closing zero.
fn png_text<'a>(rest: &'a [u8], keyword: &[u8]) -> Option<Cow<'a, [u8]>> {
    let (is_compressed, text) = png_chunks(rest).find_map(|(name, body)| {
        match (&name, body.strip_prefix(keyword)?) {
            (b"tEXt", text) => Some((false, text)),
            (b"zTXt", [_method, text @ ..]) => Some((true, text)),
            // The text follows its language and its translated keyword.
            (b"iTXt", [flag, _method, rest @ ..]) => {
                Some((*flag != 0, rest.splitn(3, |&byte| byte == 0).nth(2)?))
            }
            _ => None,
        }
    })?;
    if !is_compressed {
        return Some(text.into());
    }
    let mut plain = Vec::new();
    ZlibDecoder::new(text).take(MAX_TEXT).read_to_end(&mut plain).ok()?;
    Some(plain.into())
}

/// ImageMagick stores EXIF in a PNG as text, with three lines of header and then lines of hexadecimal digits.
fn image_magick_exif(rest: &[u8]) -> Option<Vec<u8>> {
    let text = png_text(rest, b"Raw profile type exif\0")?;
    let digits: Vec<u8> = text.split(|&byte| byte == b'\n').skip(3).flatten().copied().collect();
    let exif = hex::decode(digits).ok()?;
    Some(exif.strip_prefix(EXIF_MARK).unwrap_or(&exif).to_vec())
}
