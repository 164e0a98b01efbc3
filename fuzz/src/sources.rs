//! What `pack` reads.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use loader_format::crc32c;
use loader_store::net::{self, Net};
use loader_store::{Location, Locator};
use shardtool::write::pack::{Labels, Options, PackJob, TokenOptions};

use crate::{accepted, two_files};

/// Keeps the runtime alive, so that each run need not start one.
static NET: LazyLock<Arc<Net>> = LazyLock::new(net::lease);

/// Writes the files, and reads `source` among them as a dry run does.
fn pack(files: &[(&str, &[u8])], source: &str, options: impl FnOnce(&Path) -> Options) {
    LazyLock::force(&NET);
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    let options = Options { dry_run: true, skip_bad: true, ..options(folder.path()) };
    let source = folder.path().join(source).display().to_string();
    let destination = Location::local(&folder.path().join("shards")).unwrap();
    let job = PackJob::plan(&source, &destination, &mut Locator::default(), options, &());
    accepted(job.and_then(|mut job| job.settle(&()).and_then(|()| job.finish(&()))));
}

fn with_array(_: &Path) -> Options {
    Options { arrays: vec!["ids".into()], ..Options::default() }
}

fn with_tokens(tokens: TokenOptions) -> impl FnOnce(&Path) -> Options {
    |_| Options { tokens, ..Options::default() }
}

pub fn table(input: &[u8]) {
    let files = [("in/a.jpg", &b"a"[..]), ("in/b c.jpg", b"b"), ("in/d/1.jpg", b"d"), ("table", input)];
    pack(&files, "in", |folder| {
        let labels = Labels::Tables(vec![Location::local(&folder.join("table")).unwrap()]);
        Options { labels, ..Options::default() }
    });
}

/// Two files are the `segments` and the `wav.scp` of Kaldi, and one is any other manifest.
pub fn segments(input: &[u8]) {
    let (first, second) = two_files(input);
    let files = [("in/a.wav", &b"a"[..]), ("manifest", first), ("segments", first), ("wav.scp", second)];
    pack(&files, "in", |folder| {
        let manifest = folder.join(if second.is_empty() { "manifest" } else { "segments" });
        Options { labels: Labels::Segments(vec![Location::local(&manifest).unwrap()]), ..Options::default() }
    });
}

pub fn json_lines(input: &[u8]) {
    let files = [("a.jsonl", input)];
    pack(&files, "a.jsonl", with_array);
    let tokens = TokenOptions {
        tokens_column: Some("ids".into()),
        mask_column: Some("mask".into()),
        ..TokenOptions::default()
    };
    pack(&files, "a.jsonl", with_tokens(tokens));
}

/// The first file is the chats, and the second is the model's `config.json`.
pub fn chats(input: &[u8]) {
    const TOKENIZER: &str = r#"{
        "added_tokens": [
            {"id": 1, "content": "</s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false},
            {"id": 2, "content": "<image>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "</s>": 1, "<image>": 2, "a": 3}, "unk_token": "?"}
    }"#;
    const TEMPLATE: &str = "{{ tools | tojson }}{% for turn in messages %}{{ turn.role }}: \
        {% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}\
        {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\
        {% for call in turn.tool_calls %}{{ call | tojson }}{% endfor %}</s>{% endfor %}\
        {% if add_generation_prompt %}assistant: {% endif %}";
    let (chats, config) = two_files(input);
    let files = [
        ("a.jsonl", chats),
        ("model/config.json", if config.is_empty() { b"{}" } else { config }),
        ("model/tokenizer.json", TOKENIZER.as_bytes()),
        ("model/chat_template.jinja", TEMPLATE.as_bytes()),
    ];
    pack(&files, "a.jsonl", |folder| {
        let tokenizer = Some(folder.join("model").display().to_string());
        let tokens =
            TokenOptions { tokenizer, chat_column: Some("messages".into()), ..TokenOptions::default() };
        Options { tokens, ..Options::default() }
    });
}

/// The input is four files of a dataset.
pub fn lerobot(mut input: &[u8]) {
    let names = [
        "in/meta/info.json",
        "in/meta/tasks.parquet",
        "in/meta/episodes/chunk-000/file-000.parquet",
        "in/data/chunk-000/file-000.parquet",
    ];
    let files = names.map(|name| {
        let (file, rest) = two_files(input);
        input = rest;
        (name, file)
    });
    pack(&files, "in", |_| Options::default());
}

pub fn parquet(input: &[u8]) {
    pack(&[("a.parquet", input)], "a.parquet", |_| Options::default());
}

/// Tries the input as a whole file, and as the only record of a file with valid checksums.
pub fn tfrecord(input: &[u8]) {
    let masked = |bytes: &[u8]| crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (input.len() as u64).to_le_bytes();
    for file in [input, &[&length, &masked(&length)[..], input, &masked(input)].concat()] {
        pack(&[("a.tfrecord", file)], "a.tfrecord", |_| Options::default());
    }
}

pub fn mds(input: &[u8]) {
    let (index, shard) = two_files(input);
    pack(&[("in/index.json", index), ("in/shard.00000.mds", shard)], "in", |_| Options::default());
}

pub fn megatron(input: &[u8]) {
    let (index, tokens) = two_files(input);
    pack(&[("a.idx", index), ("a.bin", tokens)], "a.idx", |_| Options::default());
}

pub fn flat_tokens(input: &[u8]) {
    for dtype in [None, TokenOptions::parse_dtype("uint16").ok()] {
        let tokens = TokenOptions { dtype, end_token: Some("0".into()), ..TokenOptions::default() };
        pack(&[("a.bin", input)], "a.bin", with_tokens(tokens));
    }
}

pub fn archive(input: &[u8]) {
    let name = if input.starts_with(b"PK") { "a.zip" } else { "a.tar" };
    pack(&[(name, input)], name, |_| Options::default());
}
