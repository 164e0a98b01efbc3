//! A field together with what is worked out once from it and its neighbours, and the decoding of its one cell.

use std::borrow::Cow;

use loader_base::type_map::TypeMap;
use loader_base::{Result, ensure};
use loader_format::{compression, name};

use super::parts::salt_of;
use super::{Field, Needs, Output, Takes, stack};
use crate::dataset::Dataset;
use crate::dataset::members::{WantedMember, WantedParts};
use crate::fetch::{Member, MemberLoader, RowView};
use crate::plan::{PART_MARK, RowCost, VariableSize};

pub struct PreparedField {
    pub field: Field,
    pub needs: Needs,
    pub output: Output,
    /// The extensions that its member may have, by priority.
    pub extensions: Vec<String>,
    /// Keeps this field's random draws apart from those of other fields.
    pub salt: u64,
    /// The first of the fields that share its decode, if there are several.
    pub shared_decode: Option<usize>,
    /// Whether its member is left unread, for the codec to open.
    pub is_deferred: bool,
    /// If its member goes straight into its column, this is the place of that read among the reads of a row.
    pub copied_read: Option<usize>,
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    /// Holds a member that has been gunzipped, or a row that has been encoded.
    pub(super) bytes: Vec<u8>,
    pub(super) per_thread: TypeMap,
    pub(super) per_sample: TypeMap,
}

/// Returns the key by which members are sorted. Numbers go by their values, so `2.jpg` comes before `10.jpg`.
///
/// A bare extension comes first, because `pack` names the first image of a list `jpg` and the next `images_1.jpg`.
fn name_order(extension: &str) -> (bool, Vec<(usize, Vec<u8>)>) {
    let runs = extension.as_bytes().chunk_by(|one, next| one.is_ascii_digit() && next.is_ascii_digit());
    let key = |run: &[u8]| {
        let zeros = run.iter().take_while(|&&byte| byte == b'0').count();
        (run.len() - zeros, run[zeros..].to_vec())
    };
    (extension.contains('.'), runs.map(key).collect())
}

fn is_gzipped(extension: &str) -> bool {
    extension == "gz" || extension.ends_with(".gz")
}

impl PreparedField {
    pub fn new(field: &Field, all: &[Field], decode_keys: &[Option<u64>]) -> Result<Self> {
        let (needs, output) = (field.codec.needs(), field.codec.output());
        field.check(&needs).map_err(|error| error.at(format_args!("field {:?}", field.name)))?;
        if let Some((companion, what)) = stack::companion(&field.name, &output) {
            let is_free = all.iter().all(|other| other.name != companion);
            ensure!(is_free, Usage, "{companion:?} holds {what} of {:?}; rename that field", field.name);
        }
        let shares = |&other: &usize| {
            needs.decode_key.is_some()
                && decode_keys[other] == needs.decode_key
                && all[other].extensions == field.extensions
        };
        let sharers: Vec<usize> = (0..all.len()).filter(shares).collect();
        Ok(Self {
            field: field.clone(),
            extensions: field.all_extensions(&needs),
            salt: salt_of(field.draws_like.as_ref().unwrap_or(&field.name)),
            shared_decode: (sharers.len() > 1).then(|| sharers[0]),
            is_deferred: false,
            copied_read: None,
            needs,
            output,
        })
    }

    pub fn cost(&self) -> RowCost {
        let cost = self.field.codec.cost();
        RowCost {
            fixed_bytes: self.output.row_bytes().unwrap_or(0) as u64,
            variable: self.copied_read.map_or(self.output.variable_size(cost), |_| VariableSize::Planned),
            fixed_ns: cost.fixed_ns,
            ns_per_stored_byte: cost.ns_per_stored_byte,
        }
    }

    /// Returns the members that it wants of a dataset's samples, unless it takes several and those cannot be listed.
    pub(crate) fn wanted_members(&self, dataset: &Dataset) -> Option<Vec<WantedMember>> {
        if let Takes::Several(matches) = &self.needs.takes {
            let matching = dataset.all_extensions()?.into_iter().filter(|extension| matches(extension));
            return Some(
                matching.map(|it| WantedMember { extensions: vec![it.into()], is_deferred: false }).collect(),
            );
        }
        if let Takes::Nothing = self.needs.takes {
            return Some(Vec::new());
        }
        // A gzipped member can only be read whole.
        let gzipped: Vec<String> = self.extensions.iter().filter(|it| it.ends_with(".gz")).cloned().collect();
        let has_gzipped = dataset.mean_member_size(&gzipped) > 0.0;
        let mean_bytes = if has_gzipped { 0.0 } else { dataset.mean_member_size(&self.extensions) };
        let is_deferred = self.needs.defers_from.is_some_and(|least| mean_bytes >= least);
        Some(vec![WantedMember { extensions: self.extensions.clone(), is_deferred }])
    }

    /// Returns the parts that the plan should read for it, if there are any.
    pub(crate) fn wanted_parts(&self) -> Option<WantedParts> {
        let choice = self.needs.parts.clone().filter(|_| self.is_deferred)?;
        Some(WantedParts { field: self.field.name.clone(), extensions: self.extensions.clone(), choice })
    }

    /// Returns its member of a row, and the extension that was found.
    #[inline]
    pub fn find<'a>(&self, view: &RowView<'a>) -> Option<(&str, Member<'a>)> {
        self.extensions.iter().find_map(|extension| Some((extension.as_str(), view.member(extension)?)))
    }

    /// Returns a member's bytes as the codec takes them. `buffer` holds them if they were gzipped.
    #[inline]
    pub fn plain<'a>(
        &self,
        extension: &str,
        stored: &'a [u8],
        limit: u64,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        if self.needs.takes_stored_bytes || !is_gzipped(extension) {
            return Ok(stored);
        }
        compression::gunzip(stored, limit, buffer)?;
        Ok(buffer)
    }
}

/// Returns the line of one step, of a member in JSON Lines that must have a line for each step of its episode.
pub(super) fn line_of(member: &[u8], step: u64, steps: u64) -> Result<&[u8]> {
    let lines = || member.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    let count = lines().count() as u64;
    ensure!(
        count == steps,
        Sample,
        "it has {count} lines, and its episode has {steps} steps; it needs one for each"
    );
    Ok(lines().nth(step as usize).unwrap_or_default())
}

/// Returns all members of a row whose extensions match, with those extensions, in the order of their names.
pub(crate) fn matching_members<'a>(
    view: &RowView<'a>,
    loader: &mut MemberLoader<'_>,
    matches: &dyn Fn(&str) -> bool,
) -> Result<Vec<(String, Cow<'a, [u8]>)>> {
    let named = view.members.iter().map(|&member| (name::extension(member.extension), member));
    let loaded = named
        .filter(|(extension, _)| !extension.starts_with(PART_MARK) && matches(extension))
        .map(|(extension, member)| Ok((extension, loader.bytes(member)?)));
    let mut several = loaded.collect::<Result<Vec<_>>>()?;
    several.sort_by_cached_key(|(extension, _)| name_order(extension));
    Ok(several)
}
