//! Reads the bytes of a planned member, wherever they are.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use loader_base::{Error, Result, error, text};
use loader_format::Crc;
use loader_format::in_place::{Placement, Reference, Source};
use loader_store::{Object, Reader, local};

use super::Transcode;
use super::copy::{BLOCK, LARGE, Sink};
use super::formats::pieces::size_of_file;
use super::formats::spool::{Spool, Spooled};
use super::in_place::name_in_place;
use super::input::{File, Input, Origin, Remuxed};

pub(crate) fn changed_while_packing(file: impl std::fmt::Display) -> Error {
    error!(Data, "{file} changed while it was being packed; run the command again once nothing writes to it")
}

/// Finds the faults of a large file that can be found before any of it is written.
pub(super) fn probe(input: &Input, file: &File) -> Result<()> {
    if let (Some(root), Origin::Loose { changed }) = (input.root.path(), file.origin) {
        let path = local::under(root, &file.name);
        let now = local::open(&path)?.1;
        if (now.len(), local::changed(&now)) != (file.size, changed) {
            return Err(changed_while_packing(path.display()));
        }
    }
    Ok(())
}

pub(crate) fn read_spooled(spool: &Spooled, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    local::read_at(&spool.file, "the temporary file".as_ref(), &mut bytes, range.start)?;
    Ok(bytes)
}

pub(crate) fn copy_spooled(spool: &Spooled, range: Range<u64>, sink: &mut impl Sink) -> Result<()> {
    range.clone().step_by(BLOCK as usize).try_for_each(|start| {
        let piece = start..range.end.min(start + BLOCK);
        sink.put_placed(&read_spooled(spool, piece.clone())?, &Placement::within(&spool.placements, piece))
    })
}

/// Hands `take` a range of a file a piece at a time. With a `source`, each piece comes with its place in that file.
fn read_range(
    object: &Arc<Object>,
    range: Range<u64>,
    source: Option<&Arc<Source>>,
    mut take: impl FnMut(&[u8], &[Placement]) -> Result<()>,
) -> Result<()> {
    range.clone().step_by(LARGE as usize).try_for_each(|start| {
        let piece = start..range.end.min(start + LARGE);
        let place = |source: &Arc<_>| Placement {
            start: 0,
            source: Arc::clone(source),
            reference: Reference::plain(piece.clone()),
        };
        take(&object.read_blocking(piece.clone(), &Arc::default())?, source.map(place).as_slice())
    })
}

/// Puts a video together from its own bytes and those of its source. Returns whether it is as it was when it was cut.
fn copy_remuxed(
    input: &Input,
    (mut offset, size): (u64, u64),
    video: &Remuxed,
    in_place: bool,
    sink: &mut impl Sink,
) -> Result<bool> {
    let spool = input.spool.as_ref().expect("spooled files have a spool");
    let object = &input.containers[video.container as usize].object;
    let source = in_place.then(|| size_of_file(&object.location)).transpose()?;
    let source = source.map(|size| Arc::new(Source { name: video.source.clone(), size }));
    let (mut crc, mut done) = (Crc::default(), 0);
    let mut put = |bytes: &[u8], placements: &[Placement]| {
        crc.update(bytes);
        sink.put_placed(bytes, placements)
    };
    for (shared, start) in video.shared.iter().chain([&(size..size, 0)]) {
        put(&read_spooled(spool, offset..offset + shared.start - done)?, &[])?;
        read_range(object, *start..start + shared.end - shared.start, source.as_ref(), &mut put)?;
        (offset, done) = (offset + shared.start - done, shared.end);
    }
    Ok(crc.value() == video.crc)
}

/// A temporary file that takes the bytes of one member.
struct Temporary<'a>(fs::File, &'a Spool);

impl Sink for Temporary<'_> {
    fn begin_member(&mut self, _: &[u8], _: u64) -> Result<()> {
        Ok(())
    }

    fn put_placed(&mut self, bytes: &[u8], _: &[Placement]) -> Result<()> {
        self.0.write_all(bytes).map_err(|cause| self.1.error(cause))
    }
}

/// Transcodes the videos among a sample's files. The list has a place for each file, unless nothing is transcoded.
pub(super) fn transcoded(
    input: &Input,
    files: &[File],
    how: Option<Transcode>,
    scratch: &Spool,
) -> Result<Vec<Option<fs::File>>> {
    let Some(how) = how else { return Ok(Vec::new()) };
    let transcode = |file: &File| {
        let mut copy = Temporary(scratch.another_file()?, scratch);
        copy_file(input, file, false, &mut copy)?;
        how.run(&copy.0, None, scratch)
            .map_err(|error| error.at(format_args!("{} in {}", text::name(&file.name), input.root)))
    };
    files.iter().map(|file| file.is_video().then(|| transcode(file)).transpose()).collect()
}

/// Copies the bytes of a file. With `in_place`, those that may stay in the source come with their places there.
pub(super) fn copy_file(input: &Input, file: &File, in_place: bool, sink: &mut impl Sink) -> Result<()> {
    let unchanged = match (file.origin, input.root.path()) {
        (Origin::Loose { .. }, _) if in_place && name_in_place(file).is_some() => {
            let (location, name) = (input.root.join(&file.name), text::name(&file.name).into());
            let (object, source) = (Object::new(location, Some(file.size)), Source { name, size: file.size });
            read_range(&object.into(), 0..file.size, Some(&source.into()), |bytes, placed| {
                sink.put_placed(bytes, placed)
            })?;
            return probe(input, file);
        }
        (Origin::Remuxed { offset, number }, _) => {
            copy_remuxed(input, (offset, file.size), &input.remuxed[number as usize], in_place, sink)?
        }
        (Origin::Loose { changed }, Some(root)) => {
            let path = local::under(root, &file.name);
            let failed = |cause| Error::io("read", path.display(), cause);
            let opened = local::open_any(&path)?;
            let count = sink.file(&opened, file.size, failed)?;
            let now = opened.metadata().map_err(failed)?;
            (count, now.len(), local::changed(&now)) == (file.size, file.size, changed)
        }
        (Origin::Loose { .. }, None) if file.size <= LARGE => {
            let bytes = input.root.join(&file.name).read(2 * LARGE)?;
            sink.put(&bytes)?;
            bytes.len() as u64 == file.size
        }
        (Origin::Loose { .. }, None) => {
            let location = input.root.join(&file.name);
            sink.drain(&mut Reader::open(&location)?, |cause| Error::io("read", &location, cause))?
                == file.size
        }
        (Origin::Spooled { offset }, _) => {
            let spool = input.spool.as_ref().expect("spooled files have a spool");
            copy_spooled(spool, offset..offset + file.size, sink)?;
            true
        }
        (Origin::Streamed { .. }, _) => {
            return Err(error!(Internal, "a streamed member has not been spooled"));
        }
        (Origin::Inside { container, offset }, _) => {
            let container = &input.containers[container as usize];
            read_range(&container.object, offset..offset + file.size, None, |bytes, _| sink.put(bytes))?;
            let location = &container.object.location;
            location.path().is_none() || location.version()? == container.changed
        }
    };
    if !unchanged {
        return Err(changed_while_packing(format_args!("{} in {}", text::name(&file.name), input.root)));
    }
    Ok(())
}
