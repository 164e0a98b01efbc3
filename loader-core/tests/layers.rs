//! A module may use only those that a sample has passed before it.

use std::fs;
use std::path::{Path, PathBuf};

/// Each entry may use those before it. The modules of one entry may use each other.
const LAYERS: [&[&str]; 16] = [
    &["error", "text", "locks", "sync", "trace"],
    &["interrupt", "parallel", "process", "progress"],
    &["random", "stats", "ring", "pool", "cpu"],
    &["format"],
    &["store"],
    &["cache"],
    &["dataset"],
    &["order"],
    &["plan"],
    &["fetch"],
    &["codec"],
    &["driver"],
    &["checkpoint"],
    &["review"],
    &["write"],
    &["telemetry"],
];

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn source_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| source_files(&entry.unwrap().path())).collect()
}

/// The first name of each path that starts at the crate, inside braces too.
fn used_names(source: &str) -> Vec<&str> {
    fn first_word(text: &str) -> &str {
        text.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
    }
    let mut names = Vec::new();
    for rest in source.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => names.extend(group.split(';').next().unwrap().split(',').map(first_word)),
            None => names.push(first_word(rest)),
        }
    }
    names
}

fn later_modules<'a>(module: &str, source: &'a str) -> Vec<&'a str> {
    let own = layer_of(module).unwrap_or_else(|| panic!("give the module {module} a layer"));
    used_names(source).into_iter().filter(|name| layer_of(name).is_some_and(|used| used > own)).collect()
}

#[test]
fn modules_import_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut faults = Vec::new();
    for file in source_files(&root).into_iter().filter(|file| !file.ends_with("src/lib.rs")) {
        let top = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap());
        let source = fs::read_to_string(&file).unwrap();
        let later = later_modules(top.file_stem().unwrap().to_str().unwrap(), &source);
        if !later.is_empty() {
            faults.push(format!("{} uses {later:?}", file.display()));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn an_import_against_the_flow_is_noticed() {
    let source = "use crate::order::Row;\nuse crate::{Result, codec::Dtype};\nfn f() { crate::driver::g() }";
    assert_eq!(later_modules("plan", source), ["codec", "driver"]);
}
