//! Makes a document of a row.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Map, Value};

use super::buffer::DocumentBuffer;
use super::{Origin, TokenRecipe};
use crate::codec::Dtype;
use crate::format::json;
use crate::write::pack::formats::pieces::{Content, FileKind, SourceFile, TokenRun};
use crate::write::pack::formats::record::Cell;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::piles::{Converter, bad_record};
use crate::write::tokenizer::Tokenizer;
use crate::{Error, Kind, Result, ensure, error, text};

type Cells = Vec<(String, Cell)>;

/// A document, or a part of a long one. One without tokens is left out.
#[derive(Default)]
pub struct Document {
    /// As they are stored.
    pub tokens: Vec<u8>,
    pub mask: Vec<u8>,
    /// The row's other columns, if it is to be a sample of its own.
    pub json: String,
    /// Whether more of it follows.
    pub continues: bool,
}

pub struct Encoder<'a> {
    recipe: &'a TokenRecipe,
    text: Option<TextEncoder>,
    has_warned_of_type: AtomicBool,
}

struct TextEncoder {
    tokenizer: Tokenizer,
    /// What it puts around every text, such as a start token.
    frame: Vec<u32>,
}

/// Takes a column out of the row.
fn take(cells: &mut Cells, column: &str, flag: &str) -> Result<Cell> {
    let Some(position) = cells.iter().position(|(name, _)| name == column) else {
        let names = text::first_so_many(cells.iter().map(|(name, _)| text::excerpt(name)), 20);
        let others = if cells.is_empty() { "nor any other".into() } else { format!("only {names}") };
        return Err(error!(
            Data,
            "it has no column {column:?}, {others}; add it, or choose another with {flag}"
        ));
    };
    Ok(cells.remove(position).1)
}

fn wrong_value(column: &str, value: &Value, wanted: &str) -> Error {
    let shown = if value.is_null() { "null".into() } else { text::excerpt(&json::to_string(value)) };
    error!(Data, "its column {column:?} holds {shown}, and not {wanted}; fix it")
}

fn text_of(column: &str, cell: Cell) -> Result<String> {
    match cell {
        Cell::Value(Value::String(text)) | Cell::MaybeText(text) => Ok(text),
        Cell::Feature(mut items) if items.len() == 1 => text_of(column, items.remove(0)),
        // Some writers do not mark their strings as text.
        Cell::Blob(bytes, _) => String::from_utf8(bytes)
            .map_err(|_| error!(Data, "its column {column:?} is not valid UTF-8; save its text as UTF-8")),
        other => Err(match other.into_value() {
            // All rows will be alike, so this is no record to skip.
            Value::Array(turns) if turns.iter().any(|turn| turn.get("role").is_some()) => error!(
                Usage,
                "the column {column:?} holds chats; apply the model's chat template in Python, and pack the ids \
                 with --tokens-column and --mask-column, or write them with Writer"
            ),
            value => wrong_value(column, &value, "text"),
        }),
    }
}

/// The items of a list, each converted.
fn list_of<T>(
    column: &str,
    cell: Cell,
    wanted: &str,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<Vec<T>> {
    ensure!(!cell.holds_bytes(), Data, "its column {column:?} holds bytes, and not a list; choose another");
    let value = cell.into_value();
    let items = value.as_array().ok_or_else(|| wrong_value(column, &value, "a list"))?;
    items.iter().map(|item| convert(item).ok_or_else(|| wrong_value(column, item, wanted))).collect()
}

fn mask_value(value: &Value) -> Option<u8> {
    let number = value.as_f64().filter(|&number| number == 0.0 || number == 1.0);
    value.as_bool().or(number.map(|number| number == 1.0)).map(u8::from)
}

/// Whether these look like the low and high halves of wider ids.
fn are_halves(ids: &[u32]) -> bool {
    const TELLING_LENGTH: usize = 64;
    const LARGEST_HIGH_HALF: u32 = 3;
    let are_high = |first: usize| ids.iter().skip(first).step_by(2).all(|&id| id <= LARGEST_HIGH_HALF);
    ids.len() >= TELLING_LENGTH && are_high(0) != are_high(1)
}

impl<'a> Encoder<'a> {
    pub fn new(recipe: &'a TokenRecipe) -> Result<Self> {
        let has_warned_of_type = false.into();
        let Origin::Text { tokenizer, .. } = &recipe.origin else {
            return Ok(Self { recipe, text: None, has_warned_of_type });
        };
        let tokenizer = tokenizer.load()?;
        let frame = tokenizer.encode("")?;
        Ok(Self { recipe, text: Some(TextEncoder { tokenizer, frame }), has_warned_of_type })
    }

    fn stored(&self, ids: &[u32]) -> Result<Vec<u8>> {
        let TokenRecipe { vocabulary_size, dtype, .. } = *self.recipe;
        if let Some(id) = ids.iter().max().filter(|&&id| u64::from(id) >= vocabulary_size) {
            return Err(error!(
                Data,
                "the token {id} is out of range, since ids are below {vocabulary_size}; check --tokenizer and --dtype"
            ));
        }
        let mut bytes = vec![0; ids.len() * dtype.size()];
        Dtype::Uint32.convert(bytemuck::cast_slice(ids), dtype, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether ids that exist stand for no text.
    fn is_empty(&self, ids: &[u32]) -> bool {
        ids.is_empty() || ids == self.recipe.end_token.as_slice()
    }

    fn add_end_if_lacking(&self, ids: &mut Vec<u32>) {
        ids.extend(self.recipe.end_token.filter(|end| ids.last() != Some(end)));
    }

    fn tokenise(&self, text: &str, encoder: &TextEncoder) -> Result<Document> {
        let mut ids = encoder.tokenizer.encode(text)?;
        if ids.len() <= encoder.frame.len() {
            return Ok(Document::default());
        }
        let ends_itself =
            encoder.frame.last() == self.recipe.end_token.as_ref() && ids.last() == encoder.frame.last();
        ids.extend(self.recipe.end_token.filter(|_| !ends_itself));
        Ok(Document { tokens: self.stored(&ids)?, ..Document::default() })
    }

    fn take_ids(&self, cells: &mut Cells, column: &str, mask_column: Option<&str>) -> Result<Document> {
        let cell = take(cells, column, "--tokens-column")?;
        let mut ids =
            list_of(column, cell, "an id from 0 to 2**32 - 1", |it| u32::try_from(it.as_u64()?).ok())?;
        let mut mask = Vec::new();
        if let Some(mask_column) = mask_column {
            mask = list_of(mask_column, take(cells, mask_column, "--mask-column")?, "0 or 1", mask_value)?;
            ensure!(
                mask.len() == ids.len(),
                Data,
                "its mask has {} for {}; give it one for each",
                text::count(mask.len() as u64, "value"),
                text::count(ids.len() as u64, "token")
            );
        }
        if self.is_empty(&ids) {
            return Ok(Document::default());
        }
        self.add_end_if_lacking(&mut ids);
        if let Some(&last) = mask.last() {
            mask.resize(ids.len(), last);
        }
        Ok(Document { tokens: self.stored(&ids)?, mask, ..Document::default() })
    }

    fn convert_row(&self, mut cells: Cells) -> Result<Document> {
        let mut document = match (&self.recipe.origin, &self.text) {
            (Origin::Text { column, .. }, Some(encoder)) => {
                self.tokenise(&text_of(column, take(&mut cells, column, "--text-column")?)?, encoder)?
            }
            (Origin::Ids { column, mask_column }, _) => {
                self.take_ids(&mut cells, column, mask_column.as_deref())?
            }
            _ => return Err(error!(Internal, "a row has come where there are no columns")),
        };
        if self.recipe.separate {
            let mut values = Map::new();
            for (name, cell) in cells {
                ensure!(
                    !cell.holds_bytes(),
                    Data,
                    "its column {name:?} holds bytes, which json cannot; drop the column"
                );
                values.insert(name, cell.into_value());
            }
            document.json = json::to_string(&values.into());
        }
        Ok(document)
    }

    fn convert_run(&self, run: &TokenRun, file: &SourceFile) -> Result<Document> {
        let mut ids = vec![0u32; run.bytes.len() / run.dtype.size()];
        run.dtype.convert(&run.bytes, Dtype::Uint32, bytemuck::cast_slice_mut(&mut ids)).map_err(
            |error| error!(Data, "a token is out of range ({error}); check the type of the file's tokens"),
        )?;
        if matches!(file.kind, FileKind::Flat(_))
            && are_halves(&ids)
            && !self.has_warned_of_type.swap(true, Relaxed)
        {
            log::warn!(
                "every second id in {} is about 0, so its tokens are probably wider than {}; check --dtype",
                file.location,
                run.dtype
            );
        }
        if run.is_first && run.is_last && self.is_empty(&ids) {
            return Ok(Document::default());
        }
        // A flat file is cut at its end tokens, and gets none that it lacks.
        if run.is_last && !matches!(file.kind, FileKind::Flat(_)) {
            self.add_end_if_lacking(&mut ids);
        }
        Ok(Document { tokens: self.stored(&ids)?, continues: !run.is_last, ..Document::default() })
    }
}

impl Converter for Encoder<'_> {
    type Item = Document;
    type Buffer<'b>
        = DocumentBuffer<'b>
    where
        Self: 'b;

    fn columns(&self) -> Vec<String> {
        match &self.recipe.origin {
            _ if self.recipe.separate => Vec::new(),
            Origin::Text { column, .. } => vec![column.clone()],
            Origin::Ids { column, mask_column } => [column].into_iter().chain(mask_column).cloned().collect(),
            Origin::Binary => Vec::new(),
        }
    }

    fn convert(&self, content: Content, file: &SourceFile) -> Result<Document> {
        match content {
            // One wrong token among bare ones means a wrong type or tokenizer, so it is never skipped.
            Content::Tokens(run) => {
                self.convert_run(&run, file).map_err(|it| Error::new(Kind::Data, it.to_string()))
            }
            row => row.cells(file).and_then(|cells| self.convert_row(cells)).map_err(bad_record),
        }
    }

    fn buffer(&self, spool: Spool) -> DocumentBuffer<'_> {
        DocumentBuffer::new(self.recipe, spool)
    }
}
