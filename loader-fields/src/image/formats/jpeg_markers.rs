//! Checks a JPEG by its markers alone, before anything is decoded.
//!
//! zune-jpeg, like libjpeg, makes up the pixels that a damaged file lacks, and it stops at the crop's last
//! row. Whether an image is bad must not depend on its crop, so the whole file is looked over first.

use loader_base::{Result, ensure, error};

const END: u8 = 0xd9;
const SCAN: u8 = 0xda;
const RESTART_INTERVAL: u8 = 0xdd;
const FIRST_RESTART: u8 = 0xd0;

/// The frame header.
#[derive(Default)]
pub struct FrameHeader {
    /// The marker, which tells how the image is coded.
    process: u8,
    precision: u8,
    pub width: usize,
    pub height: usize,
    components: Vec<Component>,
}

struct Component {
    id: u8,
    /// Its blocks in a unit, across and down.
    sampling: [usize; 2],
    /// A bit for each coefficient that a scan has coded so far.
    coded: u64,
}

pub struct Outline {
    pub frame: FrameHeader,
    pub has_end: bool,
}

/// Reads a big-endian number of two bytes.
pub(crate) fn wide(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

impl FrameHeader {
    fn read(process: u8, body: &[u8]) -> Option<Self> {
        let component = |&[id, sampling, _]: &[u8; 3]| Component {
            id,
            sampling: [sampling >> 4, sampling & 15].map(|factor| usize::from(factor.max(1))),
            coded: 0,
        };
        Some(Self {
            process,
            precision: *body.first()?,
            height: wide(body, 1)?,
            width: wide(body, 3)?,
            components: body.get(6..)?.as_chunks().0.iter().map(component).collect(),
        })
    }

    pub(crate) fn is_progressive(&self) -> bool {
        self.process & 3 == 2
    }

    pub(crate) fn is_lossless(&self) -> bool {
        self.process & 3 == 3
    }

    fn is_arithmetic(&self) -> bool {
        self.process & 8 != 0
    }

    /// Names a rare feature of the file, if it has one. A decoder that fails on such a file has not found damage.
    pub(crate) fn unsupported_feature(&self) -> Option<String> {
        let is_odd = |factor: &usize| !factor.is_power_of_two();
        if let Some(Component { sampling: [across, down], .. }) =
            self.components.iter().find(|it| it.sampling.iter().any(is_odd))
        {
            return Some(format!("its sampling is {across}x{down}"));
        }
        match self.precision {
            _ if self.process & 4 != 0 => Some("it is hierarchical, or JPEG-LS".into()),
            8 | 0 if self.is_lossless() => {
                Some("it is lossless, and neither plain grey nor full colour".into())
            }
            8 | 0 => None,
            bits => Some(format!("its samples have {bits} bits")),
        }
    }

    /// Returns the units of a scan of these components, and the blocks in all of them.
    fn units_and_blocks(&self, ids: &[u8]) -> (usize, usize) {
        let side = if self.is_lossless() { 1 } else { 8 };
        let size = [self.width, self.height];
        let most = [0, 1].map(|axis| self.components.iter().map(|it| it.sampling[axis]).max().unwrap_or(1));
        let mut scanned = self.components.iter().filter(|it| ids.contains(&it.id));
        if ids.len() == 1 {
            let own = scanned.next().map_or([1, 1], |component| component.sampling);
            let blocks =
                [0, 1].map(|axis| (size[axis] * own[axis]).div_ceil(most[axis] * side)).iter().product();
            return (blocks, blocks);
        }
        let units: usize = [0, 1].map(|axis| size[axis].div_ceil(most[axis] * side)).iter().product();
        (units, units * scanned.map(|it| it.sampling[0] * it.sampling[1]).sum::<usize>())
    }

    /// Checks the scan with this header, whose data begins `rest`, and gives the length of that data.
    fn check_scan(&mut self, header: &[u8], rest: &[u8], interval: usize) -> Result<usize> {
        let (&count, header) = header.split_first().unwrap_or((&0, &[]));
        let ids: Vec<u8> = header.iter().step_by(2).take(count.into()).copied().collect();
        let (units, blocks) = self.units_and_blocks(&ids);
        let (length, restarts) = coded_data(rest)?;
        if length == rest.len() {
            // The caller checks whether the file is cut short.
            return Ok(length);
        }
        ensure!(
            interval == 0 || restarts + 1 >= units.div_ceil(interval),
            Sample,
            "the JPEG is damaged (it has lost a restart marker, or the data before one)"
        );

        // Later scans of a progressive file can pass over thousands of blocks with one code.
        let (first, last, is_refinement) = match header.get(2 * ids.len()..) {
            Some(&[first, last, bits, ..]) if self.is_progressive() => {
                (first.min(63), last.min(63), bits >> 4 > 0)
            }
            _ => (0, 63, false),
        };
        let band = u64::MAX >> (63 - last) & u64::MAX << first;
        for component in self.components.iter_mut().filter(|it| ids.contains(&it.id)) {
            // The meaning of such a scan's codes depends on the coefficients so far.
            ensure!(
                !is_refinement || first == 0 || component.coded & band == band,
                Sample,
                "the JPEG is damaged (it has lost a scan that a later one refines)"
            );
            component.coded |= band;
        }
        if first == 0 {
            let (width, height) = (self.width, self.height);
            ensure!(
                self.is_arithmetic() || 8 * length >= blocks,
                Sample,
                "the JPEG claims to be {width}x{height}, which the {length} bytes of its scan cannot hold"
            );
        }
        Ok(length)
    }
}

/// Returns the length of the coded data at the start of `bytes`, and the restart markers in it.
fn coded_data(bytes: &[u8]) -> Result<(usize, usize)> {
    let mut restarts = 0;
    for at in memchr::memchr_iter(0xff, bytes) {
        match bytes.get(at + 1) {
            None | Some(0x00 | 0xff) => {}
            Some(&marker @ 0xd0..=0xd7) => {
                let is_next = usize::from(marker - FIRST_RESTART) == restarts % 8;
                ensure!(
                    is_next,
                    Sample,
                    "the JPEG is damaged (it has lost a restart marker, or the data before one)"
                );
                restarts += 1;
            }
            Some(_) => return Ok((at, restarts)),
        }
    }
    Ok((bytes.len(), restarts))
}

/// Thumbnails have markers of their own, but inside segments, which are stepped over.
pub fn outline(data: &[u8]) -> Result<Outline> {
    let mut frame = FrameHeader::default();
    let mut interval = 0;
    let mut rest = data.get(2..).unwrap_or_default();
    while let Some(found) = memchr::memchr(0xff, rest) {
        rest = &rest[found + 1..];
        let marker = match rest.first() {
            None => break,
            Some(0x00 | 0x01 | 0xd0..=0xd8 | 0xff) => continue,
            Some(&END) => {
                let is_whole =
                    !frame.components.is_empty() && frame.components.iter().all(|it| it.coded != 0);
                ensure!(
                    is_whole,
                    Sample,
                    "the JPEG is cut short: it ends before all its colours have a scan"
                );
                return Ok(Outline { frame, has_end: true });
            }
            Some(&marker) => marker,
        };
        let Some((segment, after)) = wide(rest, 1).and_then(|length| rest[1..].split_at_checked(length))
        else {
            break;
        };
        let body = segment.get(2..).unwrap_or_default();
        rest = after;
        match marker {
            0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf | 0xf7 if frame.components.is_empty() => {
                frame = FrameHeader::read(marker, body)
                    .ok_or_else(|| error!(Sample, "the JPEG's frame header is damaged"))?;
            }
            RESTART_INTERVAL => interval = wide(body, 0).unwrap_or(0),
            SCAN => rest = &rest[frame.check_scan(body, rest, interval)?..],
            _ => {}
        }
    }
    Ok(Outline { frame, has_end: false })
}
