//! Turns samples into the columns of a batch.
//!
//! A [`Field`] says which member of a sample to take. Its [`Codec`] says what that member becomes, and at
//! what cost. The [`Decoder`] runs all fields over a row, and knows none of them by name: they live in the
//! crate `loader-fields`.
//!
//! A batch is decoded in `BatchPart`s of consecutive rows, which any thread may take. A field whose rows
//! have one known size writes straight into the batch's slot. Any other grows a slot for each part, and
//! those are joined at the end.

mod batch_part;
mod chats;
mod column;
mod column_part;
mod decoder;

mod field;

pub mod parts;
mod portion;
mod prepared;
mod stack;

use std::any::Any;
use std::borrow::Cow;

use loader_base::random::Key;
use loader_base::type_map::TypeMap;
use loader_base::{Result, error};
use loader_format::{Dtype, Scalar};
use loader_store::cache::Records;
use serde::Deserialize;

pub(crate) use self::batch_part::BatchPart;
pub use self::batch_part::Decoded;
pub(crate) use self::chats::ChatFormat;
pub use self::chats::{RowImage, RowImages};
pub(crate) use self::column::ByteStrings;
pub use self::column::{ArrayType, Column, Object, Ragged};
pub use self::column_part::Cell;
pub(crate) use self::decoder::DecodedRow;
pub use self::decoder::{Decoder, Fields, Limits, Stacking};
use crate::fetch::{MemberFile, RowView};
use crate::order::Row;
use crate::plan::VariableSize;
use crate::rows::Segment;

pub use self::field::{Field, Missing};
pub(crate) use self::portion::{Portion, PortionLayout};
pub use self::prepared::Scratch;

/// A codec decodes one kind of field. Only the first three methods must be written.
pub trait Codec: Any + Send + Sync {
    fn output(&self) -> Output;

    fn cost(&self) -> Cost;

    /// Writes one row's value. An error of kind `Sample` means that the member is bad, and may be skipped.
    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome>;

    /// Checks the caller's options, once.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Says what it needs of a row, if that is other than the bytes of one member that the caller names.
    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Writes a row whose every element is the number that stands in for a missing member. A codec whose rows vary in size must say how.
    fn fill(&self, value: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        let Output::Fixed(row) = self.output() else { unreachable!("the codec has no fill of its own") };
        row.dtype.fill(value, cell.reserve(row.bytes())?)
    }
}

/// What a codec needs of each row and of the loader.
#[derive(Default)]
pub struct Needs {
    pub takes: Takes,
    /// The members to take if the caller names none.
    pub usual_members: Option<UsualMembers>,
    /// Whether its output is just the member, which may then go straight to its cell without [`Codec::decode`].
    pub copies_member: bool,
    /// Whether a `.gz` member is given as it is stored, and not gunzipped.
    pub takes_stored_bytes: bool,
    /// If the average member has at least this many bytes, it is not read, and the codec opens it to read parts.
    pub defers_from: Option<f64>,
    /// The parts of its member that it will read, if it defers reading and can tell them beforehand.
    pub parts: Option<parts::PartChoice>,
    /// The type of the number that may stand in for a missing member, if one may.
    pub fill_dtype: Option<Dtype>,
    /// Fields that take the same member and have the same number here can share one decode.
    pub decode_key: Option<u64>,
    /// If it keeps decoded values in the dataset's cache, this is how the caller asked for that.
    pub cache_option: Option<&'static str>,
    /// Says which tokens of a row get a label, if this codec gives labels.
    pub labelling: Option<Labelling>,
}

#[derive(Default)]
pub enum Takes {
    /// The member with the first of the field's extensions.
    #[default]
    Member,
    /// All members whose extensions pass a test.
    Several(Box<dyn Fn(&str) -> bool + Send + Sync>),
    /// The parts of these arrays that a row of tokens consists of.
    Arrays(Vec<String>),
    /// No member. The codec works from the row's segment, or from what earlier fields have left.
    Nothing,
}

#[derive(Clone)]
pub struct Labelling {
    /// The extension of the array that is 0 for the tokens that get no label.
    pub mask: Option<String>,
}

/// The layout of a codec's rows.
#[derive(Clone)]
pub enum Output {
    /// Arrays of one type and shape, which is known beforehand.
    Fixed(ArrayType),
    /// Byte strings.
    Bytes,
    /// Arrays that stay a list.
    Arrays,
    /// Arrays or objects. They become one array if all are arrays of one type and shape, and otherwise stay a list.
    Values,
    /// The codec only prepares something for later fields, and the batch has no column for it.
    Nothing,
    /// Arrays that become one, and so must agree in shape. If they do not, `advice` says what to do.
    Stacked { advice: &'static str },
    /// Arrays that become one by padding their first axis, to `length` or else to the longest. Their own
    /// lengths become a further column.
    Padded { pad: Scalar, length: Option<usize>, advice: &'static str },
    /// Arrays that become one along their first axis. Where each row begins becomes a further column.
    Concatenated,
    /// Arrays from which one value is made for the whole batch.
    Joined(Joining),
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Joining {
    /// The rows are joined end to end, into a batch of one row.
    Flat,
    /// Along their first axis.
    FirstAxis,
    /// Gives the offset of each document, and then the end of the last. It takes the documents' lengths as int32, as do all
    /// the variants below.
    Offsets,
    Longest,
    /// The offsets are given, and the longest length becomes a further column.
    OffsetsAndLongest,
    /// The number of each token's document in the batch, as int32 with one row for each of the batch's rows.
    DocumentNumbers,
    /// The same numbers, as a batch of one row.
    FlatDocumentNumbers,
}

/// What decoding a row takes. The times need only be right to a factor of two or so.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub fixed_ns: f64,
    pub ns_per_stored_byte: f64,
    /// Whether the output may be many times the member's size, as that of a compressed format is.
    pub expands: bool,
}

#[derive(Clone, Copy)]
pub struct UsualMembers {
    /// What such a member is called, as in "there is no image member".
    pub noun: &'static str,
    /// The extensions, in order of priority.
    pub extensions: &'static [&'static str],
}

/// One member, and what a codec may need to decode it.
pub struct Input<'a> {
    pub data: &'a [u8],
    /// Where `data` comes from.
    pub origin: Origin,
    pub row: Row,
    /// The part of its sample that the row is. A whole sample may have none.
    pub segment: Option<&'a Segment>,
    /// The whole row, from which a codec that takes arrays gets them.
    pub view: &'a RowView<'a>,
    /// The images of a row of chats.
    pub images: &'a RowImages<'a>,
    /// The most bytes that a value whose size the caller has not chosen may take when it is decoded.
    pub most_bytes: u64,
    /// If it takes several members, their extensions and bytes, in the order of their names.
    pub several: &'a [(String, Cow<'a, [u8]>)],
    /// The parts of its member that were planned, after their description. It is empty if none were.
    pub parts: &'a [Cow<'a, [u8]>],
    /// Opens the member, if the codec defers reading and the dataset allows that. `data` may then be empty.
    pub open_member: Option<&'a dyn Fn() -> Result<MemberFile>>,
    /// The place of the value inside a JSON member.
    pub path: Option<&'a str>,
    /// The source of all random draws. Fields that must draw alike, as an image and its mask, get one key.
    pub key: Key,
    /// The source of the draws that all fields of the row share.
    pub row_key: Key,
    /// This is set if other fields can share this decode.
    pub sharing: Option<Sharing<'a>>,
    /// The cache, if [`Needs::cache_option`] asked for it.
    pub records: Option<&'a Records>,
    /// Values that last as long as the thread, such as buffers.
    pub per_thread: &'a mut TypeMap,
    /// Values that last for one sample, by which its fields share work.
    pub per_sample: &'a mut TypeMap,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Member,
    /// The row is a step, and the data is its line of a member in JSON Lines.
    Line,
    /// The data is the field's default.
    StandIn,
}

/// The bytes of each range that was planned for a row.
pub type FetchedParts<'a> = &'a [Cow<'a, [u8]>];

impl<'a> Input<'a> {
    /// Parses the description of the parts, and returns it with the bytes of the others, if any parts were planned.
    pub fn planned<T: Deserialize<'a>>(&self) -> Result<Option<(T, FetchedParts<'a>)>> {
        let Some((described, others)) = self.parts.split_first() else { return Ok(None) };
        let parsed = serde_json::from_slice(described);
        parsed.map(|it| Some((it, others))).map_err(|cause| error!(Internal, "a plan is not valid ({cause})"))
    }
}

/// The fields that can share one decode.
#[derive(Clone, Copy)]
pub struct Sharing<'a> {
    /// A number that is the same for all these fields, and differs from that of any other group.
    pub number: usize,
    /// Their codecs, each with the key of its draws.
    pub fields: &'a [(&'a dyn Codec, Key)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// The member has no value at the field's path, so the field's default applies.
    NoValue,
}

impl Output {
    fn variable_size(&self, cost: Cost) -> VariableSize {
        match self {
            Self::Fixed(_) | Self::Nothing => VariableSize::None,
            _ if cost.expands => VariableSize::Expanded,
            _ => VariableSize::AsStored,
        }
    }

    /// Returns the bytes of a row, if they are known beforehand.
    fn row_bytes(&self) -> Option<usize> {
        match self {
            Self::Fixed(row) => Some(row.bytes()),
            _ => None,
        }
    }
}
