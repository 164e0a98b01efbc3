//! Makes the seek table of a long sound in WAV, FLAC, MP3 or Ogg.
//!
//! The table's setup, followed by the bytes of any run of its points, is a file that [`Recording::open_part`] reads.

use std::io::{BufReader, Read, Seek, SeekFrom};

use symphonia::core::formats::well_known::{FORMAT_ID_FLAC, FORMAT_ID_MP3, FORMAT_ID_OGG, FORMAT_ID_WAVE};

use super::{Point, Stream, Table};
use crate::recording::ogg::{self, PageHeader};
use crate::recording::{Input, LEAD_IN_SECONDS, Recording};

/// A shorter sound is cheap to read whole.
pub const MIN_SECONDS: f64 = 30.0;
const POINTS_PER_SECOND: f64 = 10.0;
/// Each row would carry a larger setup along, which only a picture among the tags can cause.
const MAX_SETUP: u64 = 32 << 10;
/// The first frame of an MP3 that has sound lies within this many bytes after its tags.
const MP3_START: u64 = 16 << 10;
/// A frame of MP3 may begin hundreds of bytes back in earlier frames. Under this rate, those bytes span seconds.
const THIN_MP3_BYTES_PER_SECOND: f64 = 1500.0;
const THIN_MP3_LEAD_IN_SECONDS: f64 = 4.0;
/// The size of the block of a FLAC file that describes its stream.
const STREAM_INFO: u8 = 34;

type File<'a> = BufReader<Box<dyn Input + 'a>>;

fn bytes_at(file: &mut File<'_>, offset: u64, count: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(count).read_to_end(&mut bytes)).ok()?;
    Some(bytes)
}

/// Adds bytes to the last point, or begins a new point if they are far enough from it.
fn add(points: &mut Vec<Point>, offset: u64, size: u64, time: Option<i64>, spacing: i64) {
    match (points.last_mut(), time) {
        (Some(last), None) => last.size += size,
        (Some(last), Some(time)) if time < last.time.saturating_add(spacing) => last.size += size,
        _ => points.push(Point { offset, size, time: time.unwrap_or(0), is_key: true, is_shown: true }),
    }
}

/// Lists the points of a format whose packets follow each other with nothing in between.
fn of_packets(recording: &mut Recording<'_>, file: &mut File<'_>, spacing: i64) -> Option<Vec<Point>> {
    let mut packet = recording.next_packet().ok()?;
    let mut offset = recording.data_start;
    if recording.format() == FORMAT_ID_MP3 {
        offset += memchr::memmem::find(&bytes_at(file, offset, MP3_START)?, &packet.as_ref()?.data)? as u64;
    }
    file.seek(SeekFrom::Start(offset)).ok()?;
    let (mut points, mut stored) = (Vec::new(), Vec::new());
    while let Some(next) = packet {
        // The library does not tell where a packet is, and it passes over damage.
        stored.resize(next.data.len(), 0);
        file.read_exact(&mut stored).ok().filter(|()| *stored == *next.data)?;
        add(&mut points, offset, stored.len() as u64, Some(next.pts.get()), spacing);
        offset += stored.len() as u64;
        packet = recording.next_packet().ok()?;
    }
    Some(points)
}

/// Lists the pages of an Ogg file that follow its headers. A page that continues a packet begins no point.
fn of_pages(file: &mut File<'_>, delay: i64, spacing: i64) -> Option<Vec<Point>> {
    let (mut points, mut offset, mut end_of_last) = (Vec::<Point>::new(), 0, 0);
    while let Some(page) = PageHeader::parse(&bytes_at(file, offset, ogg::LONGEST_HEADER)?) {
        if page.granule > 0 || !points.is_empty() {
            let time = (!page.is_continued).then_some(end_of_last - delay);
            time.or(points.first().map(|it| it.time))?;
            add(&mut points, offset, page.length as u64, time, spacing);
        }
        end_of_last = end_of_last.max(page.granule);
        offset += page.length as u64;
    }
    Some(points)
}

/// Returns the table of a sound that lasts so long. `open` gives its bytes from the start.
pub fn table<'a>(
    mut recording: Recording<'_>,
    seconds: f64,
    open: &dyn Fn() -> Box<dyn Input + 'a>,
) -> Option<Table> {
    let (format, ticks_per_second) = (recording.format(), 1.0 / recording.seconds(1));
    let (mut file, spacing) = (BufReader::new(open()), (ticks_per_second / POINTS_PER_SECOND) as i64);
    let points = match format {
        FORMAT_ID_WAVE | FORMAT_ID_FLAC | FORMAT_ID_MP3 => of_packets(&mut recording, &mut file, spacing)?,
        FORMAT_ID_OGG => of_pages(&mut file, recording.start() as i64, spacing)?,
        _ => return None,
    };
    let first = points.first()?.offset;
    let setup = match format {
        FORMAT_ID_MP3 => Vec::new(),
        // The other blocks hold tags, pictures and padding. The first bit marks this one as the last.
        FORMAT_ID_FLAC => {
            [&b"fLaC\x80\0\0"[..], &[STREAM_INFO], recording.sound().extra_data.as_ref()?].concat()
        }
        _ => bytes_at(&mut file, 0, Some(first).filter(|&size| size <= MAX_SETUP)?)?,
    };
    let bytes_per_second = points.iter().map(|it| it.size).sum::<u64>() as f64 / seconds;
    let lead_in = match format {
        FORMAT_ID_MP3 if bytes_per_second < THIN_MP3_BYTES_PER_SECOND => THIN_MP3_LEAD_IN_SECONDS,
        FORMAT_ID_MP3 | FORMAT_ID_OGG => LEAD_IN_SECONDS,
        _ => 0.0,
    };
    let stream = Stream { setup, ticks_per_second: ticks_per_second.round(), seconds, origin: 0.0, lead_in };
    super::encode(&stream, &points, open())
}
