//! Writes each member as a file, under the name that it was packed from.

use std::io::Write;

use foldhash::HashMap;
use loader_base::progress::Progress;
use loader_base::{Error, Kind, Result, ensure, interrupt, text};
use loader_core::dataset::stream::Stream;
use loader_format::name;
use loader_format::sample::{Layout, Sample};
use loader_store::Location;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

#[derive(Default, Serialize)]
pub struct Unpacked {
    pub samples: u64,
    pub files: u64,
    pub bytes: u64,
    /// The samples that repeat an earlier key. Their names get `~1`, `~2` and so on.
    pub renamed: u64,
    /// What was wrong with each sample or shard that was not written.
    pub faults: Vec<String>,
}

fn write(file: &Location, bytes: &[u8]) -> Result<()> {
    let Some(path) = file.path() else { return file.put(bytes, false) };
    let create = || std::fs::File::create_new(path);
    let created =
        create().or_else(|_| std::fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| create()));
    created.and_then(|mut created| created.write_all(bytes)).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::StorageFull | std::io::ErrorKind::PermissionDenied => {
            Error::io("write", file, cause)
        }
        _ => Error::new(Kind::Sample, format!("cannot write {file}: {cause}")),
    })
}

impl Unpacked {
    fn add(&mut self, sample: Sample<'_>, folder: &Location, seen: &mut HashMap<u128, u32>) -> Result<()> {
        let key = name::unescape(sample.key());
        let parts: Vec<&[u8]> =
            key.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
        let is_inside = !parts.is_empty() && !parts.contains(&&b".."[..]) && !key.starts_with(b"/");
        ensure!(is_inside, Sample, "the key {:?} points outside the destination", text::name(&key));
        let mut key = parts.join(&b'/');
        if let earlier @ 1.. = *seen.entry(xxh3_128(&key)).and_modify(|count| *count += 1).or_default() {
            key.extend(format!("~{earlier}").bytes());
            self.renamed += 1;
        }
        for member in sample.members() {
            write(&folder.join([&key, &b"."[..], member.extension].concat()), member.data)?;
            (self.files, self.bytes) = (self.files + 1, self.bytes + member.data.len() as u64);
        }
        self.samples += 1;
        Ok(())
    }
}

pub(crate) fn unpack(stream: &Stream, folder: &Location, progress: &dyn Progress) -> Result<Unpacked> {
    // An empty folder has no file to overwrite, and no link that leads out of it. This command never makes a link.
    let is_empty = match folder.path() {
        Some(path) => {
            !path.is_file() && std::fs::read_dir(path).map_or(true, |mut entries| entries.next().is_none())
        }
        None => folder.list(true)?.is_empty(),
    };
    ensure!(is_empty, Exists, "{folder} is not empty; choose a new folder");
    progress.begin("unpacking", Stream::listed_bytes(&stream.shards).unwrap_or(0));
    let (mut unpacked, mut layout, mut seen) = (Unpacked::default(), Layout::default(), HashMap::default());
    for shard in &stream.shards {
        let walked = loader_core::fetch::stream::walk(shard, |bytes| {
            interrupt::check()?;
            let added = bytes.and_then(|bytes| {
                progress.advance(bytes.len() as u64);
                layout
                    .parse(bytes)
                    .and_then(|sample| unpacked.add(sample, folder, &mut seen))
                    .map_err(|error| error.at(&shard.origin))
            });
            match added {
                Err(fault) if fault.kind() == Kind::Sample => unpacked.faults.push(fault.to_string()),
                other => other?,
            }
            Ok(())
        });
        match walked {
            Err(fault) if matches!(fault.kind(), Kind::Data | Kind::NotFound) => {
                unpacked.faults.push(fault.to_string())
            }
            other => other?,
        }
    }
    Ok(unpacked)
}
