//! Fuzz targets. Each takes any bytes, which must be read or refused: never a panic, a hang or an internal error.

mod members;
mod sources;
mod stored;
mod text;

use loader_base::{Kind, Result};

pub type Target = fn(&[u8]);

const TARGETS: [(&str, Target); 26] = [
    ("jpeg", members::image),
    ("image", members::image),
    ("audio", members::audio),
    ("npy", members::npy),
    ("json", members::json),
    ("tar", stored::tar),
    ("index", stored::index),
    ("seek-table", stored::seek_table),
    ("in-place", stored::in_place),
    ("columns", stored::columns),
    ("manifest", stored::manifest),
    ("subset", stored::subset),
    ("state", stored::state),
    ("tokens", stored::tokens),
    ("table", sources::table),
    ("segments", sources::segments),
    ("jsonl", sources::json_lines),
    ("chats", sources::chats),
    ("lerobot", sources::lerobot),
    ("parquet", sources::parquet),
    ("tfrecord", sources::tfrecord),
    ("mds", sources::mds),
    ("megatron", sources::megatron),
    ("flat", sources::flat_tokens),
    ("archive", sources::archive),
    ("names", text::names),
];

pub fn target(name: &str) -> Target {
    TARGETS.iter().find(|(known, _)| *known == name).unwrap_or_else(|| panic!("there is no target {name}")).1
}

/// Returns the value, or `None` if the input was refused. An internal error fails the run.
#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(error.kind(), Kind::Internal, "{error}")).ok()
}

/// This separates the files of an input that stands for several.
const SEPARATOR: &[u8] = b"\n--next--\n";

fn two_files(input: &[u8]) -> (&[u8], &[u8]) {
    match input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        Some(at) => (&input[..at], &input[at + SEPARATOR.len()..]),
        None => (input, &[]),
    }
}

#[cfg(test)]
mod tests {
    /// The targets' options are JSON, which the compiler does not check.
    #[test]
    fn every_target_can_be_set_up() {
        for (_, target) in super::TARGETS {
            target(b"\0junk");
        }
    }
}
