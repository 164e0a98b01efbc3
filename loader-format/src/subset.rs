//! A saved subset: a Roaring bitmap of sample numbers, tied to the dataset that they count in.

use loader_base::{Result, ensure, error};
use roaring::RoaringTreemap;

use super::{Digest, array, crc32c};

pub const MAX_SIZE: u64 = 16 << 30;
const MAGIC: &[u8; 8] = b"SHRDLSUB";
const VERSION: u32 = 1;

/// One selection. A subset of a subset has several, and each counts in the result of the one before.
pub struct Step<B> {
    pub parent: Digest,
    pub numbers: B,
}

pub fn encode(steps: &[Step<&RoaringTreemap>]) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    for step in steps {
        bytes.extend(step.parent.0.to_le_bytes());
        step.numbers.serialize_into(&mut bytes).expect("writing to memory does not fail");
    }
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Step<RoaringTreemap>>> {
    let damaged = || error!(Data, "it is damaged or cut short; save it again");
    ensure!(bytes.starts_with(MAGIC), Data, "it is not a saved subset; name a file that Dataset.save wrote");
    let (body, checksum) = bytes.split_last_chunk::<4>().ok_or_else(damaged)?;
    if body.len() < MAGIC.len() + size_of::<u32>() || crc32c(body) != u32::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    let version = u32::from_le_bytes(array(body, MAGIC.len()));
    ensure!(version == VERSION, Data, "it has format version {version}; upgrade Shardline");

    let mut rest = &body[MAGIC.len() + size_of::<u32>()..];
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let parent;
        (parent, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
        let numbers = RoaringTreemap::deserialize_from(&mut rest).map_err(|_| damaged())?;
        steps.push(Step { parent: Digest(u128::from_le_bytes(*parent)), numbers });
    }
    Ok(steps)
}
