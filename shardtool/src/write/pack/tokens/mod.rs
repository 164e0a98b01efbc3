//! Documents of tokens, made from text or taken from ids that exist. `docs/formats.md` has their stored form.

mod buffer;
mod cells;
pub(super) mod chats;
mod encoder;
mod ids;
mod text;

use loader_base::text::excerpt;
use loader_base::{Result, ensure, error};
use loader_format::{Dtype, manifest};
use loader_store::{Location, Locator};
use serde::{Deserialize, Serialize};

pub(crate) use self::buffer::DocumentBuffer;
pub(crate) use self::cells::first_rows;
use self::chats::{ChatEncoder, ChatRecipe};
pub(crate) use self::encoder::Encoder;
use self::ids::IdColumns;
pub(crate) use self::text::SpecialTokens;
use self::text::TextEncoder;
use super::formats::flat::is_integer;
use super::formats::pieces::{FileKind, Sources};
use super::formats::spool::Spool;
use super::{Labels, Options};
use crate::write::tokenizer::{self, Tokenizer, TokenizerFile};

const TEXT_COLUMN: &str = "text";
const NO_END_TOKEN: &str = "none";
/// A corpus is taken to be templated if at least this share of its first rows look so.
const TEMPLATED_SHARE: f64 = 0.1;

#[derive(Clone, Default)]
pub struct TokenOptions {
    /// A `tokenizer.json`, its folder, or its repository.
    pub tokenizer: Option<String>,
    pub chat_column: Option<String>,
    /// A file to use in place of the tokenizer's own template.
    pub chat_template: Option<String>,
    /// A column, or `none`. Without it, any usual column of images is used.
    pub image_column: Option<String>,
    pub image_root: Option<String>,
    pub tokens_column: Option<String>,
    /// A column, or `none`. Without it, any usual column of labels is used.
    pub mask_column: Option<String>,
    /// Without it, the names of special tokens stay text, and a templated corpus is refused.
    pub special_tokens: Option<SpecialTokens>,
    /// A token, its id, or `none`.
    pub end_token: Option<String>,
    /// The type of the source's ids, where the source does not tell it.
    pub dtype: Option<Dtype>,
    /// Whether each document is a sample.
    pub separate: bool,
}

impl TokenOptions {
    /// Returns whether the options ask for tokens, whatever the source is.
    pub(crate) fn are_given(&self) -> bool {
        self.tokenizer.is_some() || self.tokens_column.is_some() || self.dtype.is_some()
    }

    pub fn parse_dtype(name: &str) -> Result<Dtype> {
        let dtype = serde_json::from_value(name.into()).ok().filter(|&dtype| is_integer(dtype));
        dtype.ok_or_else(|| error!(Usage, "{name:?} is no type of integer; give one such as uint16 or int32"))
    }
}

/// Where in a row the document is.
#[derive(Clone, Serialize, Deserialize)]
enum TokenSource {
    Text {
        column: String,
        tokenizer: TokenizerFile,
        special_tokens: SpecialTokens,
    },
    Ids(IdColumns),
    Chats(Box<ChatRecipe>),
    /// Files of bare tokens have no columns.
    Binary,
}

/// All that decides how a row becomes a document.
#[derive(Clone, Serialize, Deserialize)]
pub struct TokenRecipe {
    origin: TokenSource,
    /// The token that is appended to each document that does not end with it.
    end_token: Option<u32>,
    /// Every id is below this.
    vocabulary_size: u64,
    dtype: Dtype,
    /// Whether each document is a sample that keeps its row's other columns.
    separate: bool,
}

/// What a pack of tokens has made.
#[derive(Clone, Serialize)]
pub struct TokenReport {
    pub documents: u64,
    pub tokens: u64,
    pub empty_documents: u64,
    pub dtype: Dtype,
    pub end_token: Option<u32>,
    pub tokenizer: Option<manifest::Tokenizer>,
    /// How the source was understood, for the user to check.
    #[serde(skip)]
    pub description: Vec<String>,
}

impl TokenReport {
    /// Refuses flat files that would each become one long document, because they lack the end token.
    pub(crate) fn check_end_divides(&self, sources: &Sources) -> Result<()> {
        let are_flat = sources.files.iter().all(|file| matches!(file.kind, FileKind::Flat(_)));
        let are_uncut = (1..=sources.files.len() as u64).contains(&self.documents);
        match self.end_token.filter(|_| are_flat && are_uncut) {
            None => Ok(()),
            Some(id) => Err(error!(
                Usage,
                "the end token {id} divides no file into documents; check --end-token and --dtype, or if the \
                 files have no such token inside, give --end-token none"
            )),
        }
    }
}

fn smallest_type(vocabulary_size: u64) -> Dtype {
    let fits = |dtype: &Dtype| vocabulary_size <= 1 << (8 * dtype.size());
    [Dtype::Uint8, Dtype::Uint16].into_iter().find(fits).unwrap_or(Dtype::Uint32)
}

/// Returns the type of a file's tokens, if it has no columns.
fn binary_type(kind: &FileKind) -> Option<Dtype> {
    match kind {
        FileKind::Megatron(header) => Some(header.dtype),
        FileKind::Flat(extent) => Some(extent.dtype),
        _ => None,
    }
}

fn given_end_token(given: &str, tokenizer: Option<&Tokenizer>) -> Result<Option<u32>> {
    if given == NO_END_TOKEN {
        return Ok(None);
    }
    let id = given.parse().ok().or_else(|| tokenizer?.id_of(given));
    id.map(Some).ok_or_else(|| match tokenizer {
        Some(_) => {
            error!(Usage, "--end-token {given:?} is not in the vocabulary; give a token, its id, or none")
        }
        None => error!(Usage, "--end-token must be an id, not {given:?}, unless there is a --tokenizer"),
    })
}

/// Refuses flags that have no effect on tokens, which would otherwise be passed over in silence.
fn check_flags(options: &Options) -> Result<()> {
    let Options { table, classes, tokens, .. } = options;
    chats::check_flags(tokens, table.text_column.is_some())?;
    let unused = [
        ("--labels", !matches!(options.labels, Labels::None)),
        ("--join", options.join),
        ("--require", !options.require.is_empty()),
        ("--array", !options.arrays.is_empty()),
        ("--file-column", table.file_column.is_some()),
        ("--label-column", table.label_column.is_some()),
        ("--label-separator", classes.separator.is_some()),
        ("--delimiter", table.delimiter.is_some()),
        ("--no-header", table.no_header),
        ("--classes-from", classes.known.is_some()),
        ("--numbered-classes", classes.numbered),
    ];
    if let Some((flag, _)) = unused.iter().find(|(_, is_given)| *is_given) {
        return Err(error!(Usage, "tokens are packed without {flag}; leave it out"));
    }
    ensure!(
        options.columns.is_empty() || tokens.separate,
        Usage,
        "only --separate keeps the json that --column is taken from; add it"
    );
    ensure!(
        tokens.mask_column.is_none() || tokens.tokens_column.is_some(),
        Usage,
        "a mask needs ids that exist, so give --tokens-column too"
    );
    ensure!(
        tokens.special_tokens.is_none() || tokens.tokens_column.is_none(),
        Usage,
        "--special-tokens is for text, and ids are taken as they are; leave it out"
    );
    ensure!(
        table.text_column.is_none() || tokens.tokens_column.is_none(),
        Usage,
        "give --text-column or --tokens-column, not both"
    );
    Ok(())
}

impl TokenSource {
    fn choose(
        sources: &Sources,
        options: &Options,
        tokenizer: Option<(&Location, TokenizerFile)>,
        locator: &mut Locator,
        scratch: &Spool,
    ) -> Result<Self> {
        let (text_column, tokens) = (&options.table.text_column, &options.tokens);
        if sources.files.iter().any(|file| binary_type(&file.kind).is_some()) {
            ensure!(
                sources.files.iter().all(|file| binary_type(&file.kind).is_some()),
                Usage,
                "the source has both rows and files of bare tokens; pack them apart"
            );
            ensure!(
                text_column.is_none() && tokens.tokens_column.is_none() && tokens.chat_column.is_none(),
                Usage,
                "files of bare tokens have no columns; leave out --text-column, --chat-column and --tokens-column"
            );
            return Ok(Self::Binary);
        }
        match (&tokens.tokens_column, tokenizer) {
            (Some(column), _) => {
                IdColumns::new(column, tokens.mask_column.as_deref(), sources, scratch).map(Self::Ids)
            }
            (None, Some((file, tokenizer))) => {
                if let Some(column) = &tokens.chat_column {
                    return ChatRecipe::new(column, file, tokenizer, tokens, locator)
                        .map(|it| Self::Chats(it.into()));
                }
                ensure!(
                    tokens.dtype.is_none(),
                    Usage,
                    "the tokenizer decides the type of text's tokens; leave out --dtype"
                );
                if text_column.is_none() {
                    ids::refuse_unused_mask(TEXT_COLUMN, sources, scratch)?;
                }
                let column = text_column.as_deref().unwrap_or(TEXT_COLUMN).into();
                let special_tokens = tokens.special_tokens.unwrap_or(SpecialTokens::Text);
                Ok(Self::Text { column, tokenizer, special_tokens })
            }
            (None, None) => {
                Err(error!(Usage, "rows need --tokenizer for their text, or --tokens-column for their ids"))
            }
        }
    }
}

impl TokenRecipe {
    /// Makes the recipe, and sets the end token of each flat file in `sources`.
    pub fn new(
        sources: &mut Sources,
        options: &Options,
        locator: &mut Locator,
        scratch: &Spool,
    ) -> Result<(Self, TokenReport)> {
        check_flags(options)?;
        let given = &options.tokens;
        let location = given.tokenizer.as_ref().map(|it| tokenizer::locate(it, locator)).transpose()?;
        let file = location.as_ref().map(TokenizerFile::read).transpose()?;
        let tokenizer = file.as_ref().map(TokenizerFile::load).transpose()?;
        let origin = TokenSource::choose(sources, options, location.as_ref().zip(file), locator, scratch)?;
        // Megatron's files and rows of ids tell where their documents end. Text and flat files do not.
        let needs_end = matches!(origin, TokenSource::Text { .. })
            || sources.files.iter().all(|file| matches!(file.kind, FileKind::Flat(_)));
        let end_token = match (&given.end_token, &tokenizer) {
            (Some(token), _) => given_end_token(token, tokenizer.as_ref())?,
            (None, Some(tokenizer)) if needs_end => Some(tokenizer.find_end_token()?),
            (None, _) => None,
        };

        let image_token = if let TokenSource::Chats(chats) = &origin { chats.image_token() } else { None };
        let described =
            tokenizer.as_ref().map(|it| manifest::Tokenizer { end_token, image_token, ..it.describe() });
        let types = sources.files.iter().filter_map(|file| binary_type(&file.kind));
        let widest = types.map(Dtype::size).max().or(given.dtype.map(Dtype::size)).unwrap_or(usize::MAX);
        let any_id = 1 << (8 * widest.min(size_of::<u32>()));
        let vocabulary_size = described.as_ref().map_or(any_id, |it| it.vocabulary_size);
        if let Some(id) = end_token.filter(|&id| u64::from(id) >= vocabulary_size) {
            return Err(error!(
                Usage,
                "the id {id} of --end-token is out of range; ids are below {vocabulary_size}"
            ));
        }
        for file in &mut sources.files {
            if let FileKind::Flat(extent) = &mut file.kind {
                extent.end_token = end_token;
            }
        }

        let dtype = smallest_type(vocabulary_size);
        let recipe = Self { origin, end_token, vocabulary_size, dtype, separate: given.separate };
        if given.special_tokens.is_none() {
            recipe.refuse_templated_text(sources, scratch)?;
        }
        let mut description = vec![recipe.describe(tokenizer.as_ref(), described.as_ref())];
        if let TokenSource::Chats(chats) = &recipe.origin {
            let rows = cells::first_rows_with_files(sources, &chats.to_read(), scratch)?;
            description.extend(ChatEncoder::new(chats, locator)?.show_first(rows)?);
        }
        let report = TokenReport {
            documents: 0,
            tokens: 0,
            empty_documents: 0,
            dtype,
            end_token,
            tokenizer: described,
            description,
        };
        Ok((recipe, report))
    }

    fn has_mask(&self) -> bool {
        match &self.origin {
            TokenSource::Ids(columns) => !columns.masks.is_empty(),
            origin => matches!(origin, TokenSource::Chats(_)),
        }
    }

    /// Returns whether each document is a sample, as it must be if it may have images.
    fn has_own_samples(&self) -> bool {
        self.separate || matches!(&self.origin, TokenSource::Chats(chats) if chats.takes_images())
    }

    /// Refuses text to which a chat template seems to have been applied. A chat's roles must become tokens, and a web
    /// page's mention of one must not. Only the user knows which it is.
    fn refuse_templated_text(&self, sources: &Sources, scratch: &Spool) -> Result<()> {
        let TokenSource::Text { column, tokenizer, .. } = &self.origin else { return Ok(()) };
        let encoder = TextEncoder::new(tokenizer, SpecialTokens::Parse, self.end_token)?;
        let rows = cells::first_rows(sources, std::slice::from_ref(column), scratch)?;
        let text_of = |mut row| cells::text_of(column, cells::take(&mut row, column, "").ok()?).ok();
        let texts: Vec<String> = rows.into_iter().filter_map(text_of).collect();
        let templated: Vec<_> = texts.iter().filter(|it| encoder.is_templated(it).unwrap_or(false)).collect();
        ensure!(
            templated.is_empty() || (templated.len() as f64) < TEMPLATED_SHARE * texts.len() as f64,
            Usage,
            "the texts hold special tokens, as they do after a chat template, such as {}; give --special-tokens \
             parse to make tokens of them, or --special-tokens text to encode them as any other text",
            excerpt(templated[0])
        );
        Ok(())
    }

    fn describe(&self, tokenizer: Option<&Tokenizer>, described: Option<&manifest::Tokenizer>) -> String {
        let name = described.map_or("", |it| &it.name);
        let source = match &self.origin {
            TokenSource::Text { column, .. } => format!("Tokenising column {} with {name}", excerpt(column)),
            TokenSource::Ids(IdColumns { ids, masks, .. }) => {
                let masks: String = masks.iter().map(|it| format!(", masked by {}", excerpt(it))).collect();
                format!("Taking the ids of column {}{masks}", excerpt(ids))
            }
            TokenSource::Chats(chats) => {
                return format!(
                    "Tokenising the chats of column {} with {name}, stored as {}",
                    excerpt(&chats.column),
                    self.dtype
                );
            }
            TokenSource::Binary => "Taking the files' ids".into(),
        };
        let end = match self.end_token.map(|id| (id, tokenizer.and_then(|it| it.token_of(id)))) {
            Some((id, Some(token))) => format!("the end token is {id}, {}", excerpt(&token)),
            Some((id, None)) => format!("the end token is {id}"),
            None => "no end token is added or looked for".into(),
        };
        format!("{source}, stored as {}; {end}", self.dtype)
    }
}
