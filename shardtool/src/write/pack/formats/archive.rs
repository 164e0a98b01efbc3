//! The members of tar and zip archives.

use std::io::{BufRead, BufReader};
use std::sync::Arc;

use foldhash::HashMap;
use loader_base::{Error, Result, error, text};
use loader_format::compression::{self, Compression};
use loader_format::encoding::{self, Encoding};
use loader_format::name::{base_start, is_junk};
use loader_format::scan::Walker;
use loader_format::tar::Type;
use loader_store::{Location, Object, Reader};

use super::Gatherer;
use crate::write::pack::input::{Container, Origin};

/// Returns the path with no `.`, `..` or empty parts, unless it leaves the archive.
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
    /// Returns the name to pack a member under, unless it is junk or unsafe.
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
    let in_place = gatherer.in_place.get(&location.identity()).cloned();
    let mut reader = Reader::of_tar(location, in_place.as_ref())?;
    let is_plain =
        Compression::of(reader.fill_buf().map_err(|cause| Error::io("read", location, cause))?).is_none();
    let changed = location.version()?;
    let container =
        Container { object: Arc::new(Object::new(location.clone(), None).standing_for(in_place)), changed };
    let is_in_reach = is_plain && location.has_ranges()?;
    let container =
        (is_in_reach || !gatherer.may_spool_tars()?).then(|| gatherer.input.add_container(container));
    let (mut walker, first, mut links) =
        (Walker::new(compression::plain(reader)?), gatherer.input.files.len(), Vec::new());
    while let Some(found) = walker.entry()? {
        let is_wanted = matches!(found.entry_type, Type::File | Type::HardLink | Type::SymbolicLink);
        let name = is_wanted.then(|| gatherer.admit(location, &found.name)).flatten();
        let copies = name.is_some() && container.is_none();
        let origin = match container {
            Some(container) if is_in_reach => Origin::Inside { container, offset: walker.offset() },
            Some(container) => Origin::Streamed { container, offset: walker.offset() },
            None => gatherer.spool.write(&[])?,
        };
        let mut copied = Ok(origin);
        walker.data(&found, |bytes| {
            if copies && copied.is_ok() {
                copied = gatherer.spool.write(bytes);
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

/// Returns each member's name. Those that are not marked as UTF-8 are in the code page of whoever made the archive, which
/// only all of them together can tell.
fn zip_names(
    archive: &zip::ZipArchive<BufReader<std::fs::File>>,
    location: &Location,
    given: Option<&'static Encoding>,
) -> Result<Vec<String>> {
    const UTF8_FLAG: u16 = 1 << 11;
    let is_marked =
        |number| archive.by_index_data(number).is_ok_and(|it| it.flags().as_u16() & UTF8_FLAG != 0);
    let raw: Vec<&[u8]> = archive.file_names_raw().collect();
    let mut names: Vec<String> = raw.iter().map(|name| text::name(name).into_owned()).collect();
    let unmarked: Vec<usize> = (0..raw.len()).filter(|&it| !raw[it].is_ascii() && !is_marked(it)).collect();
    let listed = unmarked.iter().map(|&number| raw[number]).collect::<Vec<_>>().join(&b'\n');
    let (_, encoding) = encoding::decode(&listed, given, format_args!("the list of names in {location}"))?;
    for number in unmarked {
        names[number] = encoding.decode_without_bom_handling(raw[number]).0.into_owned();
    }
    Ok(names)
}

pub fn zip(location: &Location, gatherer: &mut Gatherer<'_>) -> Result<()> {
    let file = BufReader::new(gatherer.spool.seekable(location)?);
    let mut archive = zip::ZipArchive::new(file)
        .map_err(|cause| error!(Data, "it is not a whole zip archive ({cause})"))?;
    let names = zip_names(&archive, location, gatherer.options.table.encoding)?;
    for (number, name) in names.into_iter().enumerate() {
        let mut member = match archive.by_index(number) {
            Ok(_) if name.ends_with(['/', '\\']) => continue,
            Ok(member) => member,
            Err(cause) => {
                gatherer.faults.push(error!(
                    Data,
                    "{location}: member {number} cannot be read ({cause}); unzip the archive first"
                ));
                continue;
            }
        };
        // Some programs on Windows write backslashes.
        let name = name.replace('\\', "/");
        let Some(name) = gatherer.admit(location, name.as_bytes()) else { continue };
        let size = member.size();
        let spooled = if member.is_symlink() {
            Err(error!(Data, "it is a link"))
        } else {
            gatherer.spool.copy(&mut member, size)
        };
        gatherer.progress.advance(size);
        match spooled {
            Ok(origin) => gatherer.add(name, size, origin),
            Err(fault) if fault.kind() == loader_base::Kind::Data => {
                gatherer.faults.push(fault.at(format_args!("{location}: {}", text::name(&name))))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
