//! Views whose rows are made from the documents of a dataset: windows, and packed rows.
//!
//! A row is a pure function of its number, so the order, subsets and resuming work as they do for samples.
//!
//! | Step | Module |
//! | --- | --- |
//! | a row's number gives its group, and that a stretch of all tokens | `rows`, `windows`, `packing` |
//! | the stretch gives samples, and their documents | `corpus`, `documents` |
//! | the documents give each row's pieces, and the indexes their members | `layout`, `group` |
//! | the pieces are copied from checked bytes | `mapped`, `chunks`, `reader` |

mod chunks;
mod corpus;
mod documents;
mod group;
mod kept;
mod layout;
mod mapped;
mod memo;
mod packing;
mod reader;
mod rows;
mod vector;
mod windows;

use std::sync::{Arc, OnceLock};

use loader_base::process::PerProcess;
use loader_base::{Kind, Result, ensure, error};
use loader_format::index::columns::LENGTH;
use loader_format::manifest::Tokenizer;
use loader_format::token_row::TokenRow;
use loader_format::{Digest, npy};

pub(super) use self::corpus::common_tokenizer;
pub use self::packing::TooLong;
pub use self::reader::{FoundRow, RowMaker, TokenReader};
use self::rows::TokenRows;
pub use self::rows::{Method, RowOptions};
use super::selection::{Bitmap, Selection};
use super::subset::{self, Selectable};
use super::{Dataset, Shard};

/// The member that divides a sample into documents.
pub const LENGTHS: &str = "lengths.npy";
/// What is kept between rows that are read one at a time.
pub const SINGLE_ROW_MEMORY: u64 = 32 << 20;
/// A mask is taken to be all zeros if this many rows, spread evenly over the data, have no label.
const MASK_PROBE_ROWS: u64 = 1000;

/// Numbered rows of tokens. It never changes, and may be used from any thread and after a fork.
pub struct TokenView {
    rows: Arc<TokenRows>,
    /// What it is a subset of, and which rows of that it has.
    subset: Option<(Arc<TokenView>, Selection)>,
    count: u64,
    digest: Digest,
    is_local: bool,
    reader: PerProcess<OnceLock<TokenReader>>,
}

/// One row, as a sample with several documents would hold it.
pub struct StoredRow {
    /// The row's number before any subset was taken.
    pub key: u64,
    /// Each is a `.npy` file.
    pub tokens: Vec<u8>,
    pub lengths: Vec<u8>,
    /// The number of the sample that each document is from.
    pub samples: Vec<u64>,
}

impl TokenView {
    pub fn new(dataset: Arc<Dataset>, options: &RowOptions) -> Result<Self> {
        let rows = Arc::new(TokenRows::new(dataset, options)?);
        Ok(Self {
            count: rows.rows(),
            digest: rows.digest,
            is_local: rows.corpus.is_local(),
            rows,
            subset: None,
            reader: PerProcess::default(),
        })
    }

    pub fn rows(&self) -> u64 {
        self.count
    }

    /// The tokens that a row holds.
    pub fn length(&self) -> u64 {
        self.rows.length
    }

    /// The tokens that are in any row, unless this is a subset.
    pub fn tokens(&self) -> Option<u64> {
        self.subset.is_none().then_some(self.rows.tokens)
    }

    /// That of the member with the tokens.
    pub fn extension(&self) -> &str {
        &self.rows.corpus.extension
    }

    /// Whether any sample has an array with this extension.
    pub fn has_array(&self, extension: &str) -> bool {
        self.rows.corpus.dataset.column_names().contains(&format!("{extension}.{LENGTH}"))
    }

    /// Refuses a mask under which these rows would teach the wrong thing, or nothing at all.
    ///
    /// `is_named` says that the caller named the mask, and did not just get it by default.
    pub fn check_mask(&self, mask: &str, is_named: bool) -> Result<()> {
        ensure!(
            is_named || !self.rows.are_windows(),
            Usage,
            "the samples have a {mask}, and Windows would cut answers off from their questions; use \
             sl.Packed, or give the labels mask={mask:?} to cut them anyway, or mask=False to learn every token"
        );
        ensure!(
            self.rows.split_by_default == 0,
            Usage,
            "the samples have a {mask}, and a row of {} tokens is too short for some of them, so answers would be \
             split from their questions; give Packed a greater length, or too_long=\"truncate\", \"drop\" or \"split\"",
            self.length()
        );
        let reader = TokenReader::new(vec![mask.into()], SINGLE_ROW_MEMORY, self.is_local, Arc::default());
        for number in (0..self.count).step_by(self.count.div_ceil(MASK_PROBE_ROWS) as usize) {
            match reader.row(self, number) {
                Ok(row) if TokenRow::of_sample(&row).labelled_tokens(Some(mask)) == 0 => {}
                // The loader reports or skips a bad row when it comes to it.
                Err(error) if error.kind() != Kind::Sample => return Err(error),
                _ => return Ok(()),
            }
        }
        Err(error!(
            Data,
            "{mask} is all zeros in the rows of {}, so there is nothing to learn; store 1 for each token of an \
             answer. transformers gives such a mask if the chat template has no {{% generation %}} block",
            self.shard_of(0).location()
        ))
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.rows.corpus.tokenizer.as_ref()
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// A row's bytes, as far as the order depends on them.
    pub fn mean_size(&self) -> u64 {
        self.rows.nominal_size()
    }

    /// Whether all its shards are files with no cache in front.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// A row's number before any subset was taken.
    fn row_of_all(&self, number: u64) -> u64 {
        self.subset.as_ref().map_or(number, |(parent, selection)| parent.row_of_all(selection.number(number)))
    }

    /// The shard in which a row's group begins.
    pub fn shard_of(&self, number: u64) -> &Shard {
        let (group, _) = self.rows.locate(self.row_of_all(number));
        self.rows.corpus.shard_of(self.rows.tokens_of(group).start)
    }

    pub fn get(&self, number: u64) -> Result<StoredRow> {
        ensure!(number < self.count, Usage, "there is no row {number} in {}", self.count);
        let reader = self.reader.get();
        let reader = reader.get_or_init(|| {
            TokenReader::new(vec![self.extension().into()], SINGLE_ROW_MEMORY, self.is_local, Arc::default())
        });
        let samples = reader.samples(self, number)?;
        let made = reader.row(self, number)?;
        let row = TokenRow::of_sample(&made);

        let segments: Vec<_> = row.array(self.extension()).into_iter().flatten().collect();
        let code = segments[0].code;
        ensure!(
            segments.iter().all(|segment| segment.code == code),
            Data,
            "the tokens of row {number} are stored in several types; read it with a Loader, which converts them"
        );
        let elements: Vec<u8> = segments.iter().flat_map(|segment| segment.elements).copied().collect();
        let lengths: Vec<u8> = row.lengths().flat_map(|length| (length as i64).to_le_bytes()).collect();
        Ok(StoredRow {
            key: self.row_of_all(number),
            tokens: npy::encode(&String::from_utf8_lossy(&code), &[row.tokens()], &elements),
            lengths: npy::encode("i8", &[segments.len()], &lengths),
            samples,
        })
    }
}

impl Selectable for TokenView {
    fn numbering(&self) -> Digest {
        self.digest
    }

    fn selected_from(&self) -> Option<(&Self, &Selection)> {
        self.subset.as_ref().map(|(parent, selection)| (&**parent, selection))
    }

    fn subset(parent: Arc<Self>, numbers: Bitmap) -> Result<Self> {
        Ok(Self {
            digest: subset::digest(parent.digest, parent.count, &numbers)?,
            count: numbers.len(),
            rows: parent.rows.clone(),
            is_local: parent.is_local,
            subset: Some((parent, Selection::new(numbers))),
            reader: PerProcess::default(),
        })
    }
}
