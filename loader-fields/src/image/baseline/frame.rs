//! The headers of a sequential, 8-bit, grey or YCbCr JPEG with one scan.

pub struct Component<'a> {
    /// The quantisation table, in zigzag order.
    pub steps: &'a [u8; 64],
    /// Each Huffman table as it is stored: 16 counts, and then the symbols.
    pub dc: &'a [u8],
    pub ac: &'a [u8],
}

pub struct BaselineFrame<'a> {
    /// Width and height.
    pub size: [usize; 2],
    /// The first component's blocks in a unit, across and down. The others have one.
    pub(super) sampling: [usize; 2],
    pub(super) components: Vec<Component<'a>>,
    /// The units between restart markers, or 0.
    pub(super) restart: usize,
    pub(super) scan: &'a [u8],
    pub exif: Option<&'a [u8]>,
}

fn wide(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

impl<'a> BaselineFrame<'a> {
    pub fn read(data: &'a [u8]) -> Option<Self> {
        let (mut steps, mut codes) = ([None; 4], [[None; 4]; 2]);
        let (mut rest, mut described, mut restart, mut exif) = (data.get(2..)?, None, 0, None);
        let scan = loop {
            let [0xff, marker, ..] = *rest else { return None };
            let mut body;
            (body, rest) = rest[2..].split_at_checked(wide(rest, 2)?)?;
            body = body.get(2..)?;
            match marker {
                0xc0 | 0xc1 if described.is_none() => described = Some(body),
                0xc4 => {
                    while let Some(&kind) = body.split_off_first() {
                        let length =
                            16 + body.get(..16)?.iter().map(|&count| usize::from(count)).sum::<usize>();
                        *codes.get_mut(usize::from(kind >> 4))?.get_mut(usize::from(kind & 15))? =
                            Some(body.split_off(..length)?);
                    }
                }
                0xdb => {
                    while let Some(&number) = body.split_off_first() {
                        *steps.get_mut(usize::from(number))? = Some(body.split_off(..64)?.first_chunk()?);
                    }
                }
                0xdd => restart = wide(body, 0)?,
                0xe1 if body.starts_with(b"Exif\0\0") => exif = exif.or(Some(body)),
                // Adobe's marker may say that the components are not YCbCr.
                0xee if body.starts_with(b"Adobe") && body.get(11) != Some(&1) => return None,
                0xe0..=0xef | 0xfe => {}
                0xda => break body,
                _ => return None,
            }
        };
        let [8, _, _, _, _, count @ (1 | 3), ref listed @ ..] = *described? else { return None };
        let [in_scan, ref chosen @ .., 0, 63, 0] = *scan else { return None };
        let (size, listed, chosen) = (
            [wide(described?, 3)?, wide(described?, 1)?],
            listed.as_chunks::<3>().0,
            chosen.as_chunks::<2>().0,
        );
        let sampling = match listed {
            [_] => [1, 1],
            [[b'R', ..], ..] => return None,
            [[_, first @ (0x11 | 0x21 | 0x22), _], [_, 0x11, _], [_, 0x11, _]] => {
                [first >> 4, first & 15].map(usize::from)
            }
            _ => return None,
        };
        let component = |(&[id, _, table], &[same, tables]): (&[u8; 3], &[u8; 2])| {
            let code = |class: usize, number: u8| *codes[class].get(usize::from(number))?;
            (id == same).then_some(Component {
                steps: (*steps.get(usize::from(table))?)?,
                dc: code(0, tables >> 4)?,
                ac: code(1, tables & 15)?,
            })
        };
        let components: Vec<_> = listed.iter().zip(chosen).map(component).collect::<Option<_>>()?;
        // libjpeg upsamples the narrowest images in another way.
        let is_usual =
            in_scan == count && components.len() == usize::from(count) && size[0] >= 8 && size[1] > 0;
        is_usual.then_some(Self { size, sampling, components, restart, scan: rest, exif })
    }
}
