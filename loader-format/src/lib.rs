//! The bytes on disk: tars in the WebDataset convention, their indexes, and the manifest.
//! `docs/formats.md` specifies them.

pub mod checksum;
pub mod chosen;
pub mod compression;
pub mod describe;
mod dtype;
pub mod encoding;
pub mod ffmpeg;
pub mod image_metadata;
pub mod in_place;
pub mod index;
pub mod json;
pub mod json_path;
pub mod manifest;
pub mod measure;
pub mod name;
pub mod npy;
pub mod orientation;
pub mod recording;
pub mod sample;
pub mod scan;
pub mod seek;
pub mod slices;
pub mod subset;
pub mod tar;
pub mod values;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::checksum::{Crc, crc32c};
pub use self::dtype::{Dtype, Scalar};

/// An XXH3-128 hash that stands for some content. It guards against accidents, not forgery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub u128);

/// Makes a [`Digest`] of a sequence of values.
#[derive(Default)]
pub struct Digester(xxhash_rust::xxh3::Xxh3Default);

impl Digester {
    pub fn number(&mut self, number: u64) -> &mut Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.number(bytes.as_ref().len() as u64).0.update(bytes.as_ref());
        self
    }

    pub fn digest(&mut self, digest: Digest) -> &mut Self {
        self.0.update(&digest.0.to_le_bytes());
        self
    }

    pub fn finish(&self) -> Digest {
        Digest(self.0.digest128())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let value = u128::from_str_radix(&text, 16).ok().filter(|_| text.len() == 32);
        value.map(Self).ok_or("a digest must be 32 hexadecimal digits")
    }
}

/// Returns the `N` bytes at `at`, for `from_le_bytes`.
#[inline]
pub fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}
