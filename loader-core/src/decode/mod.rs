//! Turns samples into the columns of a batch.
//!
//! A batch is cut into tasks of consecutive rows, which any thread may take. Fields of a known size
//! write straight into their part of the batch's slot; the others grow a slot of their own.

mod array;
mod cells;
mod dtype;
mod field;
pub mod image;
mod json;
mod scalar;

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use self::cells::{Cells, Growing};
pub use self::cells::{Column, Packed, Ragged};
pub use self::dtype::{Dtype, Scalar};
pub use self::field::Field;
use self::field::{Form, Missing};
use crate::cache::Records;
use crate::format::sample::{Layout, Sample};
use crate::format::{compression, name};
use crate::order::Row;
use crate::order::random::{Key, Purpose};
use crate::ring::Ring;
use crate::{Result, ensure, error, text};

/// What a batch holds of each sample.
pub enum Fields {
    Named(Vec<Field>),
    /// A column of bytes for each extension.
    Members,
    /// The sample's bytes as they stand in the tar, for another process to decode.
    Whole,
}

pub struct Decoder {
    fields: Fields,
    seed: u64,
    /// False when the caller takes the batch apart again, so that arrays need not agree in shape.
    stack: bool,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    layout: Layout,
    inflated: Vec<u8>,
    image: image::Scratch,
    /// The bytes that a row of each growing column took lately.
    usual: HashMap<String, usize>,
}

/// The rows that one task has decoded.
pub struct Sheet {
    rows: usize,
    wanted: usize,
    keys: Packed,
    columns: Vec<(String, Cells)>,
}

pub struct Decoded {
    pub keys: Packed,
    pub columns: Vec<(String, Column)>,
}

/// The key of all random draws for a sample.
pub fn sample_key(seed: u64, row: Row) -> Key {
    Key::new(seed, row.epoch, Purpose::Sample).with(row.sample)
}

impl Decoder {
    pub fn new(mut fields: Fields, seed: u64, stack: bool) -> Result<Self> {
        if let Fields::Named(fields) = &mut fields {
            field::resolve(fields)?;
        }
        Ok(Self { fields, seed, stack })
    }

    /// Gives the images that ask for it a cache, which `open` makes for so many fields.
    pub fn keep_pixels_in(&mut self, open: impl FnOnce(u64) -> Option<Records>) -> Result<()> {
        let Fields::Named(fields) = &mut self.fields else { return Ok(()) };
        let images = fields
            .iter_mut()
            .filter_map(|field| if let Form::Image(image) = &mut field.form { Some(image) } else { None });
        let kept: Vec<_> = images.filter(|image| image.cache).collect();
        if !kept.is_empty() {
            let lacking = || {
                error!(
                    Usage,
                    "Image(cache=True) needs an indexed dataset with a cache; pass Dataset(source, cache=DIR)"
                )
            };
            let records = Arc::new(open(kept.len() as u64).ok_or_else(lacking)?);
            kept.into_iter().for_each(|image| image.records = Some(records.clone()));
        }
        Ok(())
    }

    fn named(&self) -> &[Field] {
        if let Fields::Named(fields) = &self.fields { fields } else { &[] }
    }

    /// Whether a row costs much more than copying it.
    pub fn is_heavy(&self) -> bool {
        self.named().iter().any(|field| matches!(field.form, Form::Image(_)))
    }

    /// The bytes that a row takes in each column whose size is known.
    pub fn strides(&self) -> impl Iterator<Item = usize> {
        self.named().iter().filter(|field| matches!(field.form, Form::Image(_))).filter_map(Field::stride)
    }

    /// A guess at the bytes of a decoded row.
    pub fn row_bytes(&self, mean_size: u64) -> u64 {
        let grows = self.named().iter().any(|field| field.stride().is_none()) || self.named().is_empty();
        self.named().iter().filter_map(Field::stride).sum::<usize>() as u64
            + if grows { mean_size } else { 0 }
    }

    /// An empty sheet for each of these consecutive ranges of a batch's rows.
    pub fn sheets(&self, tasks: &[Range<usize>], ring: &Arc<Ring>) -> Result<Vec<Sheet>> {
        let sheet = |task: &Range<usize>| Sheet {
            rows: 0,
            wanted: task.len(),
            keys: Packed::default(),
            columns: Vec::new(),
        };
        let mut sheets: Vec<Sheet> = tasks.iter().map(sheet).collect();
        for field in self.named() {
            for (sheet, cells) in sheets.iter_mut().zip(Cells::for_tasks(field, tasks, ring)?) {
                sheet.columns.push((field.name.clone(), cells));
            }
        }
        Ok(sheets)
    }

    /// Adds a row. After an error, the sheet is as it was.
    pub fn add(
        &self,
        sheet: &mut Sheet,
        bytes: &[u8],
        row: Row,
        ring: &Arc<Ring>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Scratch { layout, inflated, image, usual } = scratch;
        let sample = layout.parse(bytes)?;
        let room = &cells::Room { ring, usual, rows: sheet.wanted };
        let added = match &self.fields {
            Fields::Whole => sheet.growing("").push(bytes, room),
            Fields::Members => sheet.add_members(sample, room),
            Fields::Named(fields) => {
                image.begin_sample();
                fields.iter().zip(&mut sheet.columns).try_for_each(|(field, (_, cells))| {
                    let cell = cells::Cell { cells, row: sheet.rows, room };
                    self.decode(field, sample, row, cell, inflated, image)
                        .map_err(|error| error.at(format_args!("field {:?}", field.name)))
                })
            }
        };
        if let Err(error) = added {
            sheet.columns.iter_mut().for_each(|(_, cells)| cells.truncate(sheet.rows));
            return Err(error.at(format_args!("sample {:?}", text::name(sample.key()))));
        }
        sheet.keys.push(sample.key());
        sheet.rows += 1;
        if sheet.rows == sheet.wanted {
            usual.extend(
                sheet
                    .columns
                    .iter()
                    .filter_map(|(name, cells)| Some((name.clone(), cells.growing()?.len() / sheet.rows))),
            );
        }
        Ok(())
    }

    fn decode(
        &self,
        field: &Field,
        sample: Sample<'_>,
        row: Row,
        mut cell: cells::Cell<'_>,
        inflated: &mut Vec<u8>,
        image: &mut image::Scratch,
    ) -> Result<()> {
        let data = match (field.member(sample), &field.missing) {
            (Some((data, false)), _) => data,
            (Some((data, true)), _) => compression::gunzip(data, inflated).map(|()| &inflated[..])?,
            (None, Missing::Member(stand_in)) => stand_in,
            (None, Missing::Error) => {
                let has: Vec<_> = sample.members().map(|member| name::extension(member.extension)).collect();
                let (wanted, has) = (field.wanted(), has.join(", "));
                let mend = match matches!(field.form, Form::Image(_)) && has.split(", ").any(image::is_image)
                {
                    true => "list every extension, as in \"jpg;png\"",
                    false => "name one of those, or give the field a default",
                };
                return Err(error!(Sample, "there is no {wanted} member, only {has}; {mend}"));
            }
            (None, _) => return field.write_default(&mut cell),
        };
        let key = || sample_key(self.seed, row).with(field.salt);
        let found = match &field.form {
            Form::Bytes => cell.push(data).map(|()| true),
            Form::Number(dtype) => scalar::number(data, field.path.as_deref(), *dtype, &mut cell),
            Form::Text => scalar::text(data, field.path.as_deref(), &mut cell),
            Form::Json => scalar::json(data, field.path.as_deref(), &mut cell),
            Form::Array(array) => array.decode(data, key(), &mut cell).map(|()| true),
            Form::Image(spec) => spec.decode(data, key(), field.salt, &mut cell, image).map(|()| true),
        };
        if !found? {
            let path = field.path.as_deref().unwrap_or_default();
            ensure!(
                !matches!(field.missing, Missing::Error),
                Sample,
                "the JSON has no value at {path:?}; correct the path, or give the field a default"
            );
            field.write_default(&mut cell)?;
        }
        Ok(())
    }

    /// Joins the sheets of one batch.
    pub fn finish(&self, sheets: Vec<Sheet>, ring: &Arc<Ring>) -> Result<Decoded> {
        let (mut keys, mut parts) = (Packed::default(), Vec::<(String, Vec<Cells>)>::new());
        for sheet in sheets {
            keys.append(sheet.keys);
            for (name, cells) in sheet.columns {
                match parts.iter_mut().find(|(other, _)| *other == name) {
                    Some((_, parts)) => parts.push(cells),
                    None => parts.push((name, vec![cells])),
                }
            }
        }
        let (rows, mut columns) = (keys.len(), Vec::with_capacity(parts.len()));
        for (at, (name, parts)) in parts.into_iter().enumerate() {
            let field = self.named().get(at);
            let column = Cells::join(parts, field, rows, ring)?;
            let (column, lengths) = match (column, field.map(|field| &field.form)) {
                (Column::Ragged(ragged), Some(form)) if form.stacks(self.stack) => {
                    array::stack(ragged, form, &keys, ring)
                        .map_err(|error| error.at(format_args!("field {name:?}")))?
                }
                (column, _) => (column, None),
            };
            let lengths = lengths.map(|lengths| (format!("{name}_length"), lengths));
            // Only a sample that was then skipped can have left such a column of members.
            if field.is_some() || !matches!(&column, Column::Ragged(ragged) if ragged.missing.len() == rows) {
                columns.extend([(name, column)].into_iter().chain(lengths));
            }
        }
        Ok(Decoded { keys, columns })
    }
}

impl Sheet {
    /// The column of this extension, which is missing from all rows so far if it is new.
    fn growing(&mut self, extension: impl AsRef<[u8]>) -> &mut Growing {
        let found = self.columns.iter().position(|(name, _)| name::has_extension(extension.as_ref(), name));
        let at = found.unwrap_or_else(|| {
            let name = name::extension(extension.as_ref());
            let mut growing = Growing::new(&name);
            (0..self.rows).for_each(|_| growing.push_missing());
            self.columns.push((name, Cells::Growing(growing)));
            self.columns.len() - 1
        });
        let Cells::Growing(growing) = &mut self.columns[at].1 else { unreachable!("members are bytes") };
        growing
    }

    fn add_members(&mut self, sample: Sample<'_>, room: &cells::Room<'_>) -> Result<()> {
        for member in sample.members() {
            self.growing(member.extension).push(member.data, room)?;
        }
        for (_, cells) in &mut self.columns {
            match cells {
                Cells::Growing(growing) if growing.rows() == self.rows => growing.push_missing(),
                _ => {}
            }
        }
        Ok(())
    }
}
