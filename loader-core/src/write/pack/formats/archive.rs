//! The members of tar and zip archives.

use std::io::{BufRead, BufReader};
use std::sync::Arc;

use foldhash::HashMap;

use super::Gatherer;
use crate::format::compression::{self, Compression};
use crate::format::name::{base_start, is_junk};
use crate::format::scan::Walker;
use crate::format::tar::Type;
use crate::store::{Location, Object, Reader};
use crate::write::pack::input::{Container, Origin};
use crate::{Error, Result, error, text};

/// The path with no `.`, `..` or empty parts, unless it leaves the archive.
fn normal(path: &[u8]) -> Option<Vec<u8>> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()?),
            _ => parts.push(part),
        }
    }
    Some(parts.join(&b'/'))
}

impl Gatherer<'_> {
    /// The name to pack a member under, unless it is junk or unsafe.
    fn admit(&mut self, location: &Location, name: &[u8]) -> Option<Vec<u8>> {
        let found = normal(name);
        match &found {
            None => self.faults.push(error!(
                Data,
                "{location}: the member {} points outside the archive",
                text::name(name)
            )),
            Some(name) if name.is_empty() || name.split(|&byte| byte == b'/').any(is_junk) => self.junk += 1,
            Some(_) => return found,
        }
        None
    }
}

pub fn tar(location: &Location, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let mut reader = Reader::open(location)?;
    let is_plain =
        Compression::of(reader.fill_buf().map_err(|cause| Error::io("read", location, cause))?).is_none();
    let changed = location.version()?;
    let container = Container { object: Arc::new(Object::new(location.clone(), None)), changed };
    let container = (is_plain && location.has_ranges()?).then(|| gatherer.add_container(container));
    let (mut walker, first, mut links) =
        (Walker::new(compression::plain(reader)?), gatherer.input.files.len(), Vec::new());
    while let Some(found) = walker.entry()? {
        let is_wanted = matches!(found.entry_type, Type::File | Type::HardLink | Type::SymbolicLink);
        let name = is_wanted.then(|| gatherer.admit(location, &found.name)).flatten();
        let copies = name.is_some() && container.is_none();
        let origin = match container {
            Some(container) => Origin::Inside { container, offset: walker.offset() },
            None => gatherer.spool(&[])?,
        };
        let mut copied = Ok(origin);
        walker.data(&found, |bytes| {
            if copies && copied.is_ok() {
                copied = gatherer.spool(bytes);
            }
        })?;
        copied?;
        gatherer.progress.advance(walker.offset() - found.start);
        match (name, found.entry_type) {
            (Some(name), Type::File) => gatherer.add(name, found.size, origin),
            (Some(name), Type::HardLink) => links.push((name, normal(&found.link))),
            (Some(name), _) => {
                let target = normal(&[&name[..base_start(&name)], &found.link[..]].concat());
                links.push((name, target.filter(|_| !found.link.starts_with(b"/"))));
            }
            (None, _) => {}
        }
    }
    if !links.is_empty() {
        let mut known: HashMap<Vec<u8>, _> =
            gatherer.input.files[first..].iter().map(|it| (it.name.to_vec(), (it.size, it.origin))).collect();
        for (name, target) in links {
            match target.and_then(|target| known.get(&target).copied()) {
                Some((size, origin)) => {
                    known.insert(name.clone(), (size, origin));
                    gatherer.add(name, size, origin);
                }
                None => gatherer.faults.push(error!(
                    Data,
                    "{location}: {} is a link to no file in the archive",
                    text::name(&name)
                )),
            }
        }
    }
    gatherer.input.files[first..].iter_mut().for_each(|file| file.is_member = true);
    Ok(())
}

pub fn zip(location: &Location, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let file = BufReader::new(gatherer.seekable(location)?);
    let mut archive = zip::ZipArchive::new(file)
        .map_err(|cause| error!(Data, "it is not a whole zip archive ({cause})"))?;
    for number in 0..archive.len() {
        let mut member = match archive.by_index(number) {
            Ok(member) if member.is_dir() => continue,
            Ok(member) => member,
            Err(cause) => {
                gatherer.faults.push(error!(
                    Data,
                    "{location}: member {number} cannot be read ({cause}); unzip the archive first"
                ));
                continue;
            }
        };
        // Many programs write UTF-8 without saying so, and some on Windows write backslashes.
        let raw = member.name_raw();
        let name = std::str::from_utf8(raw)
            .map_or_else(|_| encoding_rs::WINDOWS_1252.decode(raw).0, Into::into)
            .replace('\\', "/");
        let Some(name) = gatherer.admit(location, name.as_bytes()) else { continue };
        let size = member.size();
        let spooled = if member.is_symlink() {
            Err(error!(Data, "it is a link"))
        } else {
            gatherer.spool_from(&mut member, size)
        };
        gatherer.progress.advance(size);
        match spooled {
            Ok(origin) => gatherer.add(name, size, origin),
            Err(fault) if fault.kind() == crate::Kind::Data => {
                gatherer.faults.push(fault.at(format_args!("{location}: {}", text::name(&name))))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
