//! Member names in the WebDataset convention: a key, a dot, and an extension.

use memchr::memchr;

/// Returns where the last part of a path begins.
pub fn base_start(path: &[u8]) -> usize {
    // Names are short, so a plain loop beats a call to memchr.
    path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)
}

/// Returns whether an operating system left this file or folder behind, rather than the data's owner.
#[inline]
pub fn is_junk(part: &[u8]) -> bool {
    const NAMES: [&[u8]; 5] =
        [b"__MACOSX", b"Thumbs.db", b"desktop.ini", b"$RECYCLE.BIN", b"System Volume Information"];
    part.starts_with(b".") || NAMES.iter().any(|name| part.eq_ignore_ascii_case(name))
}

/// Returns whether the first part of a path is like `__meta__`, which readers pass over.
fn is_metadata(path: &[u8]) -> bool {
    path.starts_with(b"__") && {
        let first = &path[..memchr(b'/', path).unwrap_or(path.len())];
        first.len() >= 4 && first.ends_with(b"__")
    }
}

/// Returns the place of the dot between key and extension, or `None` for a member of no sample.
#[inline]
pub fn split(path: &[u8]) -> Option<usize> {
    let base = base_start(path);
    let dot = base + path[base..].iter().position(|&byte| byte == b'.')?;
    (!is_junk(&path[base..]) && !is_metadata(path) && !path.starts_with(b"__MACOSX/")).then_some(dot)
}

/// Returns an extension as readers report it.
pub fn extension(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).to_lowercase()
}

/// Returns whether a member's extension is `wanted`, which is in lower case.
#[inline]
pub fn has_extension(bytes: &[u8], wanted: &str) -> bool {
    let is_same = bytes.len() == wanted.len()
        && bytes.iter().zip(wanted.bytes()).all(|(byte, it)| byte.to_ascii_lowercase() == it);
    is_same || (!bytes.is_ascii() && extension(bytes) == wanted)
}

const ESCAPES: [(u8, &[u8]); 3] = [(b'.', b"%2E"), (b'_', b"%5F"), (b'%', b"%25")];

fn escaped_at(text: &[u8]) -> Option<u8> {
    ESCAPES.iter().find(|(_, code)| text.starts_with(code)).map(|(byte, _)| *byte)
}

/// Turns any name into a key that every reader cuts at the same place. [`unescape`] undoes it.
pub fn escape(name: &[u8]) -> Vec<u8> {
    let base = base_start(name);
    let mut key = Vec::with_capacity(name.len());
    for (at, &byte) in name.iter().enumerate() {
        let misread = match byte {
            b'.' => at >= base,
            b'_' => at == 0 && base > 0 && is_metadata(name),
            b'%' => escaped_at(&name[at..]).is_some(),
            _ => false,
        };
        match ESCAPES.iter().find(|(plain, _)| misread && *plain == byte) {
            Some((_, code)) => key.extend_from_slice(code),
            None => key.push(byte),
        }
    }
    key
}

pub fn unescape(mut key: &[u8]) -> Vec<u8> {
    let mut name = Vec::with_capacity(key.len());
    while let Some(&byte) = key.first() {
        let escaped = escaped_at(key);
        name.push(escaped.unwrap_or(byte));
        key = &key[if escaped.is_some() { 3 } else { 1 }..];
    }
    name
}

/// Returns the form in which keys are compared: as it was before it was escaped, and without tar's `./`.
pub fn plain_key(key: &[u8]) -> Vec<u8> {
    unescape(key.strip_prefix(b"./").unwrap_or(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_ends_at_the_first_dot_of_the_base_name() {
        assert_eq!(split(b"v1.0/x.seg.png"), Some(6));
        assert_eq!(split(b"./x.jpg"), Some(3));
        for stray in ["README", "d/._x.jpg", ".DS_Store", "__MACOSX/x.jpg", "__meta__/x.json", "a/Thumbs.db"]
        {
            assert_eq!(split(stray.as_bytes()), None, "{stray}");
        }
    }

    #[test]
    fn any_name_escapes_to_a_key_that_splits_whole_and_comes_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = ["a", ".", "/", "__", "%", "2E", "25", "5F"];
        for _ in 0..20_000 {
            let start: String = (0..random.usize(..9)).map(|_| parts[random.usize(..parts.len())]).collect();
            let name = format!("{start}z").into_bytes();
            let key = escape(&name);
            assert_eq!(unescape(&key), name);
            assert_eq!(split(&[&key, b".jpg".as_slice()].concat()), Some(key.len()), "{start}");
        }
    }
}
