//! Fuzz targets. Each takes any bytes, which must be read or refused: never a panic, a hang or an internal error.

mod members;
mod sources;
mod stored;
mod text;

use loader_core::{Kind, Result};

pub type Target = fn(&[u8]);

pub fn target(name: &str) -> Target {
    match name {
        "jpeg" | "image" => members::image,
        "audio" => members::audio,
        "npy" => members::npy,
        "json" => members::json,
        "tar" => stored::tar,
        "index" => stored::index,
        "columns" => stored::columns,
        "manifest" => stored::manifest,
        "subset" => stored::subset,
        "state" => stored::state,
        "tokens" => stored::tokens,
        "table" => sources::table,
        "jsonl" => sources::json_lines,
        "parquet" => sources::parquet,
        "tfrecord" => sources::tfrecord,
        "mds" => sources::mds,
        "megatron" => sources::megatron,
        "flat" => sources::flat_tokens,
        "archive" => sources::archive,
        "names" => text::names,
        _ => panic!("there is no target {name}"),
    }
}

/// The value, unless the input was refused.
#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(error.kind(), Kind::Internal, "{error}")).ok()
}

/// An input that stands for two files has this between them.
const SEPARATOR: &[u8] = b"\n--next--\n";

fn two_files(input: &[u8]) -> (&[u8], &[u8]) {
    match input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        Some(at) => (&input[..at], &input[at + SEPARATOR.len()..]),
        None => (input, &[]),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    /// Each file of `found/` once broke the target that its name begins with.
    #[test]
    fn what_was_found_stays_fixed() {
        let files: Vec<_> = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/found")).unwrap().collect();
        assert!(!files.is_empty());
        for file in files.into_iter().map(Result::unwrap) {
            let name = file.file_name().into_string().unwrap();
            println!("{name}");
            super::target(name.split('-').next().unwrap())(&fs::read(file.path()).unwrap());
        }
    }
}
