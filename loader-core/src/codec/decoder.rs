//! Runs a loader's fields over the rows of a batch.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use loader_base::random::Key;
use loader_base::ring::Ring;
use loader_base::stats::{Meter, TokenCounts};
use loader_base::{Result, ensure, error, text};
use loader_format::name;
use loader_format::seek::segments;
use loader_store::cache::Records;

use super::column_part::{ColumnPart, SlotSource};
use super::prepared::{PreparedField, Scratch, line_of, matching_members};
use super::{
    BatchPart, Cell, ChatFormat, Column, Decoded, Field, Input, Labelling, Missing, Origin, Outcome, Output,
    RowImages, Sharing, Takes, stack,
};
use crate::dataset::members::{MemberChoice, WantedMember};
use crate::fetch::config::CONFIG;
use crate::fetch::{MemberFile, MemberLoader, RowView};
use crate::order::Row;
use crate::plan::{BatchPlan, Contents, Read, RowCost, VariableSize, Wanted};
use crate::rows::tokens::MASK;
use crate::rows::{Data, Extent, RowShape, Segment};

/// The time that it takes to parse a sample's tar headers and to keep its key.
const SAMPLE_NS: f64 = 200.0;

/// What a batch holds of each sample.
#[derive(Clone)]
pub enum Fields {
    Named(Vec<Field>),
    /// A column of bytes for each extension.
    Members,
    /// Each row with all its bytes, for another process to decode.
    Encoded,
}

/// Says which arrays of varying size are stacked into one.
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
    labelling: Option<Labelling>,
    records: Option<Records>,
    /// Where members are opened and listed, if rows have only those that were chosen.
    data: Option<Data>,
    /// Whether its rows are clips or steps.
    has_segments: bool,
}

enum Content {
    Named(Vec<PreparedField>),
    /// Holds the extensions of all members if each has a read of its own, and is otherwise empty.
    Members(Vec<String>),
    Encoded,
}

/// A row that is being decoded.
pub struct DecodedRow<'a, 'b> {
    pub row: Row,
    pub view: &'a RowView<'a>,
    pub images: &'a RowImages<'a>,
    pub loader: &'a mut MemberLoader<'b>,
    /// Counts the reads of the members that codecs open.
    pub meter: &'a Arc<Meter>,
}

impl Decoder {
    pub fn new(fields: &Fields, seed: u64, stacking: Stacking) -> Result<Self> {
        let content = match fields {
            Fields::Named(all) => {
                let decode_keys: Vec<_> = all.iter().map(|field| field.codec.needs().decode_key).collect();
                Content::Named(
                    all.iter()
                        .map(|field| PreparedField::new(field, all, &decode_keys))
                        .collect::<Result<_>>()?,
                )
            }
            Fields::Members => Content::Members(Vec::new()),
            Fields::Encoded => Content::Encoded,
        };
        let limits = Limits { row: u64::MAX, padded: u64::MAX };
        let mut decoder = Self {
            limits,
            content,
            seed,
            stacking,
            labelling: None,
            records: None,
            data: None,
            has_segments: false,
        };
        decoder.labelling = decoder.named().iter().find_map(|it| it.needs.labelling.clone());
        Ok(decoder)
    }

    /// Gives a cache to the fields that ask for one. `open` gets the number of those fields, and opens the cache.
    pub(crate) fn open_cache(&mut self, open: impl FnOnce(u64) -> Option<Records>) -> Result<()> {
        let options: Vec<_> = self.named().iter().filter_map(|it| it.needs.cache_option).collect();
        let Some(option) = options.first() else { return Ok(()) };
        let records = open(options.len() as u64).ok_or_else(|| {
            error!(Usage, "{option} needs an indexed dataset with a cache; pass Dataset(source, cache=DIR)")
        })?;
        self.records = Some(records);
        Ok(())
    }

    /// Refuses fields that no row of the data can give a value.
    pub(crate) fn check_suits(&self, data: &Data, skips_bad_samples: bool) -> Result<()> {
        let (shape, mut extensions) = (data.shape(), data.dataset().and_then(|dataset| dataset.extensions()));
        if let Some(present) = extensions.as_mut().filter(|it| it.contains(segments::EXTENSION)) {
            present.extend(["json", "txt"]);
        }
        ensure!(
            *shape == RowShape::Sample || !matches!(self.content, Content::Members(_)),
            Usage,
            "{shape} need fields; fields=\"auto\" chooses some and shows them"
        );
        for PreparedField { field, needs, .. } in self.named() {
            let suits = matches!(needs.takes, Takes::Arrays(_)) != shape.is_of_one_sample();
            ensure!(suits, Usage, "the field {:?} cannot read {shape}", field.name);
            extensions
                .iter()
                .try_for_each(|present| field.check_member_exists(needs, present, skips_bad_samples))?;
        }
        Ok(())
    }

    /// Decides what is read of each row for these fields.
    pub(crate) fn choose_reads(&mut self, data: &Data, may_copy_once: bool) -> Wanted {
        if data.shape().is_of_one_sample() {
            self.has_segments = *data.shape() != RowShape::Sample;
            return self
                .choose_members(data, may_copy_once)
                .map_or(Wanted::Samples, |it| Wanted::Members(it.into()));
        }
        let mut arrays = BTreeSet::from_iter(ChatFormat::of(data).map(|it| it.extension().to_owned()));
        for prepared in self.named() {
            if let Takes::Arrays(own) = &prepared.needs.takes {
                arrays.extend(own.iter().cloned());
            }
        }
        Wanted::Arrays(arrays.into_iter().collect())
    }

    /// Returns the members to read, unless it is better to read whole samples.
    fn choose_members(&mut self, data: &Data, may_copy_once: bool) -> Option<MemberChoice> {
        let dataset = data.dataset()?;
        let fields = match &mut self.content {
            Content::Named(fields) => fields,
            Content::Members(extensions) => {
                let choice = MemberChoice::of_all(dataset).filter(|_| may_copy_once)?;
                extensions.extend(choice.wanted.iter().map(|member| member.extensions[0].clone()));
                return Some(choice);
            }
            Content::Encoded => return None,
        };
        let by_field: Vec<_> =
            fields.iter().map(|field| field.wanted_members(dataset)).collect::<Option<_>>()?;
        let mut wanted: Vec<WantedMember> = Vec::new();
        for member in by_field.iter().flatten() {
            if !wanted.contains(member) {
                wanted.push(member.clone());
            }
        }
        let takes_several = fields.iter().any(|field| matches!(field.needs.takes, Takes::Several(_)));
        let mut choice = match self.has_segments {
            true => MemberChoice::new(wanted, dataset)?.0,
            false => MemberChoice::if_worthwhile(wanted, dataset, may_copy_once && !takes_several)?,
        };
        for (field, own) in fields.iter_mut().zip(by_field) {
            field.is_deferred = own.iter().any(|member| member.is_deferred);
            field.copied_read =
                choice.wanted.iter().position(|it| field.needs.copies_member && own.contains(it));
            // The plan cannot tell the size of a segment's own text.
            field.copied_read.take_if(|_| self.has_segments);
        }
        choice.add_parts(
            fields.iter().filter_map(PreparedField::wanted_parts).collect(),
            data.row_size()?,
            self.seed,
        );
        self.data = Some(data.clone());
        Some(choice)
    }

    /// Counts the tokens of a row, and those of them that these fields give a label.
    #[inline]
    pub(crate) fn count_tokens(&self, view: &RowView<'_>, images: &RowImages<'_>) -> TokenCounts {
        let image: usize = images.all.iter().map(|image| image.tokens.len()).sum();
        let labelled = self.labelling.as_ref().map_or(0, |Labelling { mask }| match mask.as_deref() {
            // The usual mask is 0 for the tokens of images.
            Some(MASK) if view.array(MASK).next().is_some() => view.labelled_tokens(Some(MASK)),
            mask => view.labelled_tokens(mask).saturating_sub(image),
        });
        TokenCounts { all: view.tokens() as u64, labelled: labelled as u64, image: image as u64 }
    }

    /// Returns whether it only passes rows on, for another process to decode.
    pub(crate) fn encodes(&self) -> bool {
        matches!(self.content, Content::Encoded)
    }

    pub(super) fn named(&self) -> &[PreparedField] {
        match &self.content {
            Content::Named(fields) => fields,
            Content::Members(_) | Content::Encoded => &[],
        }
    }

    /// Lists the columns that are known beforehand. Each has its name, its output, and the read that it is a copy of.
    fn known_columns(&self) -> impl Iterator<Item = (&String, &Output, Option<usize>)> {
        let members = if let Content::Members(extensions) = &self.content { &extensions[..] } else { &[] };
        let members = members.iter().enumerate().map(|(read, name)| (name, &Output::Bytes, Some(read)));
        self.named().iter().map(|it| (&it.field.name, &it.output, it.copied_read)).chain(members)
    }

    pub fn stacking(&self) -> Stacking {
        self.stacking
    }

    pub fn cost(&self) -> RowCost {
        let sample = RowCost { fixed_ns: SAMPLE_NS, ..RowCost::default() };
        match &self.content {
            Content::Named(fields) => fields.iter().fold(sample, |sum, field| sum + field.cost()),
            Content::Members(read) if !read.is_empty() => {
                RowCost { variable: VariableSize::Planned, ..sample }
            }
            Content::Members(_) | Content::Encoded => RowCost { variable: VariableSize::AsStored, ..sample },
        }
    }

    /// Returns the bytes of a row in each column whose size is known beforehand.
    pub(crate) fn fixed_row_bytes(&self) -> impl Iterator<Item = usize> {
        self.named().iter().filter_map(|field| field.output.row_bytes())
    }

    /// Returns an empty part for each of these consecutive ranges of a plan's rows.
    pub fn parts(
        &self,
        plan: &BatchPlan,
        tasks: &[Range<usize>],
        ring: &Arc<Ring>,
    ) -> Result<Vec<BatchPart>> {
        let parts =
            tasks.iter().map(|rows| BatchPart::new(rows.len(), plan.stored_bytes(rows.clone()))).collect();
        let task_rows: Vec<usize> = tasks.iter().map(Range::len).collect();
        let bytes_of = |read: usize, rows: &Range<usize>| -> usize {
            plan.rows[rows.clone()]
                .iter()
                .map(|row| plan.reads[row.reads.start as usize + read].length() as usize)
                .sum()
        };
        let task_bytes = |read| {
            matches!(plan.contents, Contents::Members(_))
                .then(|| tasks.iter().map(|rows| bytes_of(read, rows)).collect())
        };
        let mut parts = self.with_columns(parts, &task_rows, &task_bytes, ring)?;
        if let (Content::Members(extensions), Contents::Members(names)) = (&self.content, &plan.contents) {
            // The columns get the order that reading whole samples gives them.
            let wanted = |name: &String| extensions.iter().position(|it| it == name);
            for part in &mut parts {
                part.columns
                    .sort_by_cached_key(|(name, _)| wanted(name).map(|it| names.first_occurrence(it)));
            }
        }
        Ok(parts)
    }

    /// Returns the memory that a thread needs in order to read the plan's largest row.
    pub(crate) fn read_buffer(&self, plan: &BatchPlan) -> u64 {
        let is_copied = |place| self.known_columns().any(|(_, _, copied_read)| copied_read == Some(place));
        let chunks = CONFIG.chunked_bytes();
        let of_read = |(place, read): (usize, &Read)| match read.length() {
            length if length < chunks => length,
            _ if is_copied(place) => chunks,
            length => length + chunks,
        };
        let of_row = |row| plan.reads[plan.reads_of(row..row + 1)].iter().enumerate().map(of_read).sum();
        plan.all_rows().map(of_row).max().unwrap_or(0)
    }

    pub(super) fn with_columns(
        &self,
        mut parts: Vec<BatchPart>,
        task_rows: &[usize],
        task_bytes: &dyn Fn(usize) -> Option<Vec<usize>>,
        ring: &Arc<Ring>,
    ) -> Result<Vec<BatchPart>> {
        for (name, output, copied_read) in self.known_columns() {
            let columns = ColumnPart::for_tasks(output, task_rows, copied_read.and_then(task_bytes), ring)?;
            for (part, column) in parts.iter_mut().zip(columns) {
                part.columns.push((name.clone(), column));
            }
        }
        Ok(parts)
    }

    /// Adds a row. After an error, the part is as it was.
    #[inline]
    pub fn add(
        &self,
        part: &mut BatchPart,
        mut row: DecodedRow<'_, '_>,
        ring: &Arc<Ring>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let view = row.view;
        part.begin_row(view.stored_bytes);
        let written = match &self.content {
            Content::Named(fields) => {
                let key = row.row.id.random_key(self.seed);
                let segment = if self.has_segments { view.segment() } else { None };
                let written = fields.iter().enumerate().try_for_each(|(column, prepared)| {
                    self.write_field(
                        prepared,
                        &mut row,
                        (key, segment.as_ref()),
                        &mut part.cell(column, ring),
                        scratch,
                    )
                    .map_err(|error| error.at(format_args!("field {:?}", prepared.field.name)))
                });
                scratch.per_sample.clear();
                written
            }
            Content::Members(_) => view.members.iter().try_for_each(|&member| {
                let column = part.member_column(member.extension);
                row.loader.copy(member, part.cell(column, ring).reserve(row.loader.length(member))?)
            }),
            Content::Encoded => {
                scratch.bytes.clear();
                let column = part.member_column(b"");
                view.encode(row.loader, &mut scratch.bytes)
                    .and_then(|()| part.cell(column, ring).write(&scratch.bytes))
            }
        };
        if let Err(error) = written {
            part.abandon_row(view.stored_bytes);
            // The image that is at fault belongs to a sample of its own, which the caller names.
            let is_named_later = row.images.has_fault();
            return Err(if is_named_later {
                error
            } else {
                error.at(format_args!("sample {:?}", text::name(view.key)))
            });
        }
        part.end_row(view.key);
        Ok(())
    }

    /// Finds what a field takes of a row, and has its codec write the cell.
    #[inline]
    fn write_field(
        &self,
        prepared: &PreparedField,
        row: &mut DecodedRow<'_, '_>,
        (key, segment): (Key, Option<&Segment>),
        cell: &mut Cell<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let DecodedRow { row, view, images, ref mut loader, meter } = *row;
        let (field, needs) = (&prepared.field, &prepared.needs);
        let member = prepared.find(view);
        if let Some((_, member)) = member.filter(|_| needs.copies_member) {
            return loader.copy(member, cell.reserve(loader.length(member))?);
        }
        let several = match &needs.takes {
            Takes::Several(matches) => matching_members(view, loader, matches)?,
            Takes::Member | Takes::Arrays(_) | Takes::Nothing => Vec::new(),
        };
        let parts = match needs.parts {
            Some(_) => view.parts(&field.name).map(|part| loader.bytes(part)).collect::<Result<_>>()?,
            None => Vec::new(),
        };
        let sharers: Vec<_> = match prepared.shared_decode {
            None => Vec::new(),
            number => {
                let sharers = self.named().iter().filter(|other| other.shared_decode == number);
                sharers.map(|other| (&*other.field.codec, key.with(other.salt))).collect()
            }
        };
        let open_member =
            || MemberFile::open(self.data.as_ref().expect("it defers"), row.id, &prepared.extensions, meter);
        let Scratch { bytes: gunzipped, per_thread, per_sample } = scratch;
        cell.bucket = row.bucket.into();
        let mut decode = |data: &[u8], origin| {
            let input = Input {
                data,
                origin,
                row,
                segment,
                parts: &parts,
                row_key: key,
                view,
                images,
                most_bytes: self.limits.row,
                several: &several,
                open_member: (prepared.is_deferred && member.is_some()).then_some(&open_member),
                path: field.path.as_deref(),
                key: key.with(prepared.salt),
                sharing: prepared
                    .shared_decode
                    .filter(|_| member.is_some())
                    .map(|number| Sharing { number, fields: &sharers }),
                records: needs.cache_option.and(self.records.as_ref()),
                per_thread,
                per_sample,
            };
            field.codec.decode(input, cell)
        };
        let outcome = match (member, &needs.takes, &field.missing) {
            (_, Takes::Several(_) | Takes::Arrays(_) | Takes::Nothing, _) => decode(&[], Origin::Member)?,
            (Some((extension, member)), ..) => loader.with_bytes(member, |stored| {
                let plain = prepared.plain(extension, stored, self.limits.row, gunzipped)?;
                match segment.map(|segment| &segment.extent) {
                    Some(&Extent::Step { step, of })
                        if extension.trim_end_matches(".gz").ends_with("jsonl")
                            && !needs.takes_stored_bytes =>
                    {
                        decode(line_of(plain, step, of)?, Origin::Line)
                    }
                    _ => decode(plain, Origin::Member),
                }
            })?,
            (None, _, Missing::Member(stand_in)) => decode(stand_in, Origin::StandIn)?,
            (None, _, Missing::Error) => {
                let is_listed =
                    segment.is_some() && view.member("json").is_some() && field.extensions == ["txt"];
                ensure!(!is_listed, Sample, "its segment has no text; give the field a default");
                return Err(field.no_member_error(needs, &self.extensions_of(row, view, meter)?));
            }
            (None, ..) => Outcome::NoValue,
        };
        match outcome {
            Outcome::Written => Ok(()),
            Outcome::NoValue => field.write_default(cell),
        }
    }

    /// Lists the extensions of all members of a row's sample, also of those that were not read.
    #[cold]
    fn extensions_of(&self, row: Row, view: &RowView<'_>, meter: &Arc<Meter>) -> Result<Vec<String>> {
        let sample =
            self.data.as_ref().map(|data| data.first_sample(row.id.source, row.id.index)).transpose()?;
        let Some((dataset, number)) = sample.flatten() else {
            return Ok(view.members.iter().map(|member| name::extension(member.extension)).collect());
        };
        let mut extensions: Vec<String> = Vec::new();
        for member in dataset.listed(dataset.locate(number), meter)?.iter().flat_map(|part| &part.members) {
            if !extensions.iter().any(|known| **known == *member.extension) {
                extensions.push(member.extension.to_string());
            }
        }
        Ok(extensions)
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
                (_, Some(Output::Nothing)) => {}
                // No row of this batch has the member.
                (Column::Ragged(rows), None) if rows.missing.len() == keys.len() => {}
                (column, _) => columns.push((name, column)),
            }
        }
        Ok(Decoded { keys, columns })
    }

    fn stacks(&self, output: &Output) -> bool {
        match output {
            Output::Stacked { .. } | Output::Values | Output::Concatenated | Output::Joined(_) => {
                self.stacking == Stacking::All
            }
            Output::Padded { .. } => self.stacking != Stacking::None,
            Output::Fixed(_) | Output::Bytes | Output::Arrays | Output::Nothing => false,
        }
    }
}
