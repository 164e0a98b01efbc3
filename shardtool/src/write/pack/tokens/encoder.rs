//! Makes a document of a row.

use loader_base::{Error, Kind, Result, ensure, error};
use loader_format::in_place::{Placement, Reference};
use loader_format::{Dtype, json};
use loader_store::Locator;
use serde_json::Map;

use super::cells::{Cells, take, text_of};
use super::chats::{ChatEncoder, ChatImage, EncodedChat};
use super::ids::IdColumns;
use super::text::TextEncoder;
use super::{TokenRecipe, TokenSource};
use crate::write::pack::formats::pieces::{Content, FileKind, SourceFile, TokenRun};
use crate::write::pack::piles::bad_record;

/// A document, or a part of a long one. One without tokens is left out.
#[derive(Default)]
pub struct Document {
    /// The tokens' bytes, in the type in which they are stored.
    pub tokens: Vec<u8>,
    /// Where those are in the source, if they stay there.
    pub placement: Option<Placement>,
    pub mask: Vec<u8>,
    pub images: Vec<ChatImage>,
    /// The row's other columns, if it is to be a sample of its own.
    pub json: String,
    /// Whether more of it follows.
    pub continues: bool,
}

pub struct Encoder<'a> {
    recipe: &'a TokenRecipe,
    text: Option<TextEncoder>,
    chats: Option<ChatEncoder<'a>>,
}

impl<'a> Encoder<'a> {
    pub fn new(recipe: &'a TokenRecipe, locator: &mut Locator) -> Result<Self> {
        let mut encoder = Self { recipe, text: None, chats: None };
        match &recipe.origin {
            TokenSource::Text { tokenizer, special_tokens, .. } => {
                encoder.text = Some(TextEncoder::new(tokenizer, *special_tokens, recipe.end_token)?);
            }
            TokenSource::Chats(chats) => encoder.chats = Some(ChatEncoder::new(chats, locator)?),
            TokenSource::Ids(_) | TokenSource::Binary => {}
        }
        Ok(encoder)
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

    /// Returns whether these ids stand for no text.
    fn is_empty(&self, ids: &[u32]) -> bool {
        ids.is_empty() || ids == self.recipe.end_token.as_slice()
    }

    fn add_end_if_lacking(&self, ids: &mut Vec<u32>) {
        ids.extend(self.recipe.end_token.filter(|end| ids.last() != Some(end)));
    }

    fn take_ids(&self, cells: &mut Cells, columns: &IdColumns) -> Result<Document> {
        let (mut ids, mut mask) = columns.take(cells)?;
        if self.is_empty(&ids) {
            return Ok(Document::default());
        }
        self.add_end_if_lacking(&mut ids);
        if let Some(&last) = mask.last() {
            mask.resize(ids.len(), last);
        }
        Ok(Document { tokens: self.stored(&ids)?, mask, ..Document::default() })
    }

    fn convert_row(&self, mut cells: Cells, file: &SourceFile) -> Result<Document> {
        let mut document = match (&self.recipe.origin, &self.text, &self.chats) {
            (.., Some(encoder)) => {
                let EncodedChat { ids, mask, images } = encoder.encode(&mut cells, file)?;
                Document { tokens: self.stored(&ids)?, mask, images, ..Document::default() }
            }
            (TokenSource::Text { column, .. }, Some(encoder), _) => {
                let ids = encoder.encode(&text_of(column, take(&mut cells, column, "--text-column")?)?)?;
                Document { tokens: self.stored(&ids)?, ..Document::default() }
            }
            (TokenSource::Ids(columns), ..) => self.take_ids(&mut cells, columns)?,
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
        if run.is_first && run.is_last && self.is_empty(&ids) {
            return Ok(Document::default());
        }
        let reference = Reference::integers(run.offset, ids.len() as u64, run.dtype, self.recipe.dtype);
        let placement = file.as_source().map(|source| Placement { start: 0, source, reference });
        // A flat file is cut at its end tokens, and gets none that it lacks.
        if run.is_last && !matches!(file.kind, FileKind::Flat(_)) {
            self.add_end_if_lacking(&mut ids);
        }
        Ok(Document { tokens: self.stored(&ids)?, placement, continues: !run.is_last, ..Document::default() })
    }

    /// Returns the columns that must be read, or an empty list if all are needed.
    pub fn columns(&self) -> Vec<String> {
        match &self.recipe.origin {
            _ if self.recipe.separate => Vec::new(),
            TokenSource::Text { column, .. } => vec![column.clone()],
            TokenSource::Ids(columns) => columns.to_read(),
            TokenSource::Chats(chats) => chats.to_read(),
            TokenSource::Binary => Vec::new(),
        }
    }

    pub fn convert(&self, content: Content, file: &SourceFile) -> Result<Document> {
        match content {
            // One wrong token among bare ones means a wrong type or tokenizer, so it is never skipped.
            Content::Tokens(run) => {
                self.convert_run(&run, file).map_err(|it| Error::new(Kind::Data, it.to_string()))
            }
            row => row
                .cells_or_paths(file, self.chats.is_some())
                .and_then(|cells| self.convert_row(cells, file))
                .map_err(bad_record),
        }
    }
}
