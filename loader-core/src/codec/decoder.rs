//! Runs a loader's fields over the rows of a batch.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use loader_base::random::{Key, Purpose};
use loader_base::ring::Ring;
use loader_base::{Result, ensure, error, text};
use loader_format::sample::{Layout, Sample, SampleBytes};
use loader_format::{compression, tar};
use loader_store::cache::Records;
use xxhash_rust::xxh3::xxh3_64;

use super::column_part::{ColumnPart, SlotSource};
use super::field::Stored;
use super::{
    BatchPart, Cell, Column, Decoded, Field, Input, Missing, Outcome, Output, Sharing, TypeMap, stack,
};
use crate::dataset::Data;
use crate::dataset::members::{MemberChoice, WantedMember};
use crate::fetch::MemberRow;
use crate::order::Row;
use crate::plan::{BatchPlan, Labelling, RowCost, VariableSize};

/// Parsing a sample's tar headers, and keeping its key.
const SAMPLE_NS: f64 = 200.0;

/// What a batch holds of each sample.
#[derive(Clone)]
pub enum Fields {
    Named(Vec<Field>),
    /// A column of bytes for each extension.
    Members,
    /// The sample's bytes as they stand in the tar, for another process to decode.
    Whole,
}

/// Which arrays of varying size become one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stacking {
    All,
    /// The caller takes the batch apart again, so arrays need not agree in shape.
    OnlyPadded,
    /// The rows are a portion of a batch, which is stacked when it is gathered.
    None,
}

/// The most bytes that decoding may take, so that one odd sample cannot exhaust the machine.
#[derive(Clone, Copy)]
pub struct Limits {
    /// For one member.
    pub row: u64,
    /// For a column whose rows are padded to the longest.
    pub padded: u64,
}

pub struct Decoder {
    pub limits: Limits,
    content: Content,
    seed: u64,
    stacking: Stacking,
    records: Option<Records>,
    /// Where deferred members are opened.
    data: Option<Data>,
}

enum Content {
    Named(Vec<PreparedField>),
    Members,
    Whole,
}

/// A field, and what is worked out once from it and its neighbours.
struct PreparedField {
    field: Field,
    output: Output,
    /// Keeps its random draws apart from those of other fields.
    salt: u64,
    /// The first of the fields that share its decode, if there are several.
    shared_decode: Option<usize>,
    is_cached: bool,
    /// The extensions to look for, if reading is deferred.
    deferred: Option<Vec<String>>,
    copies_member: bool,
    /// Its place among the wanted members, if rows are read by members.
    member: usize,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    layout: Layout,
    codecs: CodecScratch,
}

#[derive(Default)]
struct CodecScratch {
    gunzipped: Vec<u8>,
    per_thread: TypeMap,
    per_sample: TypeMap,
}

/// The key of all random draws for a sample.
pub fn sample_key(seed: u64, row: Row) -> Key {
    Key::new(seed, row.epoch, Purpose::Sample).with(row.sample)
}

fn salt(field: &str) -> u64 {
    xxh3_64(field.as_bytes())
}

/// That of the draws for one of its fields.
pub fn field_key(seed: u64, row: Row, field: &str) -> Key {
    sample_key(seed, row).with(salt(field))
}

impl PreparedField {
    fn new(field: &Field, all: &[Field]) -> Result<Self> {
        field.check().map_err(|error| error.at(format_args!("field {:?}", field.name)))?;
        let output = field.codec.output();
        if let Some((companion, what)) = stack::companion(&field.name, &output) {
            let is_free = all.iter().all(|other| other.name != companion);
            ensure!(is_free, Usage, "{companion:?} holds {what} of {:?}; rename that field", field.name);
        }
        let key = field.codec.decode_key();
        let shares = |other: &Field| {
            key.is_some() && other.codec.decode_key() == key && other.extensions == field.extensions
        };
        let is_shared = all.iter().filter(|other| shares(other)).count() > 1;
        Ok(Self {
            field: field.clone(),
            output,
            salt: salt(field.draws_like.as_ref().unwrap_or(&field.name)),
            shared_decode: all.iter().position(shares).filter(|_| is_shared),
            is_cached: field.codec.cache_option().is_some(),
            deferred: None,
            copies_member: field.codec.copies_member(),
            member: 0,
        })
    }

    fn cost(&self) -> RowCost {
        let cost = self.field.codec.cost();
        RowCost {
            fixed_bytes: self.output.row_bytes().unwrap_or(0) as u64,
            variable: self.output.variable_size(cost),
            fixed_ns: cost.fixed_ns,
            ns_per_stored_byte: cost.ns_per_stored_byte,
        }
    }
}

impl Decoder {
    pub fn new(fields: &Fields, seed: u64, stacking: Stacking) -> Result<Self> {
        let content = match fields {
            Fields::Named(all) => {
                Content::Named(all.iter().map(|field| PreparedField::new(field, all)).collect::<Result<_>>()?)
            }
            Fields::Members => Content::Members,
            Fields::Whole => Content::Whole,
        };
        let limits = Limits { row: u64::MAX, padded: u64::MAX };
        Ok(Self { limits, content, seed, stacking, records: None, data: None })
    }

    /// Gives the fields that ask for it a cache, which `open` makes for so many fields.
    pub fn open_cache(&mut self, open: impl FnOnce(u64) -> Option<Records>) -> Result<()> {
        let options: Vec<_> = self.named().iter().filter_map(|it| it.field.codec.cache_option()).collect();
        let Some(option) = options.first() else { return Ok(()) };
        let records = open(options.len() as u64).ok_or_else(|| {
            error!(Usage, "{option} needs an indexed dataset with a cache; pass Dataset(source, cache=DIR)")
        })?;
        self.records = Some(records);
        Ok(())
    }

    /// The members to read for these fields, unless it is better to read whole samples.
    pub fn choose_members(&mut self, data: &Data, may_copy_once: bool) -> Option<MemberChoice> {
        let dataset = data.dataset()?;
        let Content::Named(fields) = &mut self.content else { return None };
        fields.iter().all(|prepared| prepared.field.codec.takes_several().is_none()).then_some(())?;
        let mut wanted: Vec<WantedMember> = Vec::new();
        for prepared in &mut *fields {
            let member = prepared.field.wanted_member(dataset);
            prepared.member = wanted.iter().position(|other| *other == member).unwrap_or(wanted.len());
            if prepared.member == wanted.len() {
                wanted.push(member);
            }
        }
        let choice = MemberChoice::if_worthwhile(wanted, dataset, may_copy_once)?;
        for prepared in fields {
            let wanted = &choice.wanted[prepared.member];
            prepared.deferred = wanted.is_deferred.then(|| wanted.extensions.clone());
        }
        self.data = Some(data.clone());
        Some(choice)
    }

    /// The extensions of the arrays that the fields need in a row of tokens.
    pub fn token_arrays(&self) -> Vec<String> {
        let arrays: BTreeSet<&str> =
            self.named().iter().flat_map(|it| it.field.codec.token_arrays()).collect();
        arrays.into_iter().map(Into::into).collect()
    }

    /// Says which tokens get a label, if a field gives labels.
    pub fn labelling(&self) -> Option<Labelling> {
        self.named().iter().find_map(|it| it.field.codec.labelling())
    }

    /// Refuses fields that no sample of the data can give a value.
    pub fn check_members_exist(&self, data: &Data, skips_bad_samples: bool) -> Result<()> {
        let Some(extensions) = data.dataset().and_then(|dataset| dataset.extensions()) else { return Ok(()) };
        self.named().iter().try_for_each(|it| it.field.check_member_exists(&extensions, skips_bad_samples))
    }

    fn named(&self) -> &[PreparedField] {
        match &self.content {
            Content::Named(fields) => fields,
            Content::Members | Content::Whole => &[],
        }
    }

    pub fn stacking(&self) -> Stacking {
        self.stacking
    }

    pub fn cost(&self) -> RowCost {
        let sample = RowCost { fixed_ns: SAMPLE_NS, ..RowCost::default() };
        match &self.content {
            Content::Named(fields) => fields.iter().fold(sample, |sum, field| sum + field.cost()),
            Content::Members | Content::Whole => RowCost { variable: VariableSize::AsStored, ..sample },
        }
    }

    /// The bytes of a row in each column whose size is known beforehand.
    pub fn fixed_row_bytes(&self) -> impl Iterator<Item = usize> {
        self.named().iter().filter_map(|field| field.output.row_bytes())
    }

    /// An empty part for each of these consecutive ranges of a plan's rows.
    pub fn parts(
        &self,
        plan: &BatchPlan,
        tasks: &[Range<usize>],
        ring: &Arc<Ring>,
    ) -> Result<Vec<BatchPart>> {
        let parts = tasks.iter().map(|rows| BatchPart::new(plan.stored_bytes(rows.clone()))).collect();
        let task_rows: Vec<usize> = tasks.iter().map(Range::len).collect();
        self.with_columns(parts, &task_rows, ring)
    }

    pub(super) fn with_columns(
        &self,
        mut parts: Vec<BatchPart>,
        task_rows: &[usize],
        ring: &Arc<Ring>,
    ) -> Result<Vec<BatchPart>> {
        for PreparedField { field, output, .. } in self.named() {
            for (part, column) in parts.iter_mut().zip(ColumnPart::for_tasks(output, task_rows, ring)?) {
                part.columns.push((field.name.clone(), column));
            }
        }
        Ok(parts)
    }

    /// Adds a row. After an error, the part is as it was.
    pub fn add(
        &self,
        part: &mut BatchPart,
        bytes: SampleBytes<'_>,
        row: Row,
        ring: &Arc<Ring>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let sample = scratch.layout.read(bytes)?;
        part.begin_row(bytes.size());
        let written = match &self.content {
            Content::Named(_) => self.write_fields(part, sample, row, ring, &mut scratch.codecs),
            Content::Members => {
                sample.members().try_for_each(|it| write_member(part, it.extension, it.data, ring))
            }
            Content::Whole => match bytes {
                SampleBytes::Tar(tar) => write_member(part, b"", tar, ring),
                _ => write_member(part, b"", &sample.to_tar(), ring),
            },
        };
        end_row(part, written, sample.key(), bytes.size())
    }

    /// Whether a row of members has what [`add_members`](Self::add_members) needs. If not, its sample must be
    /// read anew: the error for a missing member lists those that are there, and a tar cannot be empty.
    #[inline]
    pub fn can_add(&self, members: &MemberRow<'_>) -> bool {
        let is_empty = || (0..members.count()).all(|member| members.extension(member).is_none());
        !members.lacks_a_required_member() && (matches!(self.content, Content::Named(_)) || !is_empty())
    }

    /// As [`add`](Self::add), for a row that is read by members.
    pub fn add_members(
        &self,
        part: &mut BatchPart,
        members: &mut MemberRow<'_>,
        row: Row,
        ring: &Arc<Ring>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let size = members.size();
        part.begin_row(size);
        let written = match &self.content {
            Content::Named(_) => self.write_fields_of_members(part, members, row, ring, &mut scratch.codecs),
            Content::Members | Content::Whole => {
                to_tar(members).and_then(|tar| write_member(part, b"", &tar, ring))
            }
        };
        end_row(part, written, members.key(), size)
    }

    fn write_fields_of_members(
        &self,
        part: &mut BatchPart,
        members: &mut MemberRow<'_>,
        row: Row,
        ring: &Arc<Ring>,
        scratch: &mut CodecScratch,
    ) -> Result<()> {
        scratch.per_sample.clear();
        let key = sample_key(self.seed, row);
        for (column, prepared) in self.named().iter().enumerate() {
            let cell = &mut part.cell(column, ring);
            let written = match members.extension(prepared.member) {
                Some(_) if prepared.copies_member => {
                    let length = members.length(prepared.member) as usize;
                    cell.reserve(length).and_then(|out| members.copy(prepared.member, out))
                }
                Some(extension) => members.with_member(prepared.member, |data| {
                    self.write_field(
                        prepared,
                        Some(prepared.field.stored(extension, data)),
                        row,
                        key,
                        cell,
                        scratch,
                    )
                }),
                None => self.write_field(prepared, None, row, key, cell, scratch),
            };
            written.map_err(|error| error.at(format_args!("field {:?}", prepared.field.name)))?;
        }
        Ok(())
    }

    fn write_fields(
        &self,
        part: &mut BatchPart,
        sample: Sample<'_>,
        row: Row,
        ring: &Arc<Ring>,
        scratch: &mut CodecScratch,
    ) -> Result<()> {
        scratch.per_sample.clear();
        let key = sample_key(self.seed, row);
        for (column, prepared) in self.named().iter().enumerate() {
            let field = &prepared.field;
            let written = match field.member(sample) {
                None if matches!(field.missing, Missing::Error) => Err(field.no_member_error(sample)),
                member => self.write_field(prepared, member, row, key, &mut part.cell(column, ring), scratch),
            };
            written.map_err(|error| error.at(format_args!("field {:?}", prepared.field.name)))?;
        }
        Ok(())
    }

    fn write_field(
        &self,
        prepared: &PreparedField,
        member: Option<Stored<'_>>,
        row: Row,
        key: Key,
        cell: &mut Cell<'_>,
        scratch: &mut CodecScratch,
    ) -> Result<()> {
        let field = &prepared.field;
        cell.bucket = row.bucket.into();
        let sharers = || {
            let sharers = self.named().iter().filter(|other| other.shared_decode == prepared.shared_decode);
            sharers.map(|other| (&*other.field.codec, key.with(other.salt))).collect()
        };
        let shared_decode = prepared.shared_decode.filter(|_| member.is_some());
        let deferred = prepared.deferred.as_ref().filter(|_| member.is_some());
        let open_member = || {
            let (dataset, number) =
                self.data.as_ref().and_then(|data| data.dataset_of(row.sample)).expect("it defers");
            dataset.open_member(row.epoch, number, deferred.expect("it defers"))
        };
        let mut several = Vec::new();
        let data = match (member, &field.missing) {
            (Some(Stored::Several(members)), _) => {
                several = members;
                &[][..]
            }
            (Some(Stored::Plain(data)), _) => data,
            (Some(Stored::Gzipped(data)), _) => {
                compression::gunzip(data, self.limits.row, &mut scratch.gunzipped)?;
                &scratch.gunzipped
            }
            (None, Missing::Member(stand_in)) => stand_in,
            (None, _) => return field.write_default(cell),
        };
        let input = Input {
            most_bytes: self.limits.row,
            data,
            deferred: deferred.map(|_| row),
            open_member: deferred.map(|_| &open_member as _),
            path: field.path.as_deref(),
            key: key.with(prepared.salt),
            is_padding: row.pad,
            several: &several,
            sharing: shared_decode.map(|number| Sharing { number, fields: &sharers }),
            records: self.records.as_ref().filter(|_| prepared.is_cached),
            per_thread: &mut scratch.per_thread,
            per_sample: &mut scratch.per_sample,
        };
        match field.codec.decode(input, cell)? {
            Outcome::Written => Ok(()),
            Outcome::NoValue => field.write_default(cell),
        }
    }

    /// Joins the parts of one batch, and stacks its arrays. Large copies are shared among `threads`.
    pub fn finish(&self, parts: Vec<BatchPart>, ring: &Arc<Ring>, threads: usize) -> Result<Decoded> {
        let (keys, column_parts) = BatchPart::by_column(parts);
        let mut columns = Vec::with_capacity(column_parts.len());
        for (position, (name, parts)) in column_parts.into_iter().enumerate() {
            let output = self.named().get(position).map(|field| &field.output);
            let memory = output.map_or(SlotSource::Ring, SlotSource::of);
            match (ColumnPart::join(parts, keys.len(), memory, ring, threads)?, output) {
                (Column::Ragged(rows), Some(output)) if self.stacks(output) => {
                    let stacked = stack::check_padding(&rows, output, &keys, self.limits.padded)
                        .and_then(|()| stack::stack(rows, &name, output, &keys, ring));
                    columns.extend(stacked.map_err(|error| error.at(format_args!("field {name:?}")))?);
                }
                // Only a sample that was then skipped can have left such a column of members.
                (Column::Ragged(rows), None) if rows.missing.len() == keys.len() => {}
                (column, _) => columns.push((name, column)),
            }
        }
        Ok(Decoded { keys, columns })
    }

    fn stacks(&self, output: &Output) -> bool {
        match output {
            Output::Stacked { .. } | Output::Concatenated | Output::Joined(_) => {
                self.stacking == Stacking::All
            }
            Output::Padded { .. } => self.stacking != Stacking::None,
            Output::Fixed(_) | Output::Bytes | Output::Arrays => false,
        }
    }
}

#[inline]
fn end_row(part: &mut BatchPart, written: Result<()>, key: &[u8], stored_bytes: u64) -> Result<()> {
    if let Err(error) = written {
        part.abandon_row(stored_bytes);
        return Err(error.at(format_args!("sample {:?}", text::name(key))));
    }
    part.end_row(key);
    Ok(())
}

/// The members as they would stand in a tar. Where two fields have the same one, it is the one that was read.
fn to_tar(members: &mut MemberRow<'_>) -> Result<Vec<u8>> {
    let mut found: Vec<(&str, usize)> =
        (0..members.count()).filter_map(|member| Some((members.extension(member)?, member))).collect();
    found.sort_by_key(|&(extension, member)| (extension, std::cmp::Reverse(members.length(member))));
    found.dedup_by_key(|&mut (extension, _)| extension);
    let mut out = Vec::new();
    for (extension, member) in found {
        let name = [members.key(), b".", extension.as_bytes()].concat();
        members.with_member(member, |data| {
            tar::write_member(&mut out, &name, data);
            Ok(())
        })?;
    }
    Ok(out)
}

fn write_member(part: &mut BatchPart, extension: &[u8], data: &[u8], ring: &Arc<Ring>) -> Result<()> {
    let column = part.member_column(extension);
    part.cell(column, ring).write(data)
}
