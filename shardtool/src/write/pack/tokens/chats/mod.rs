//! Makes a document of a chat, with the model's own template and a mask that keeps the assistant's tokens.
//!
//! [`messages`] reads the chat, [`images`] finds its images, and [`template`] gives its text. Each image is stored beside
//! the tokens, which have one placeholder for it.

mod images;
mod jinja;
mod messages;
mod model;
mod template;

use loader_base::text::count;
use loader_base::{Kind, Result, ensure, error};
use loader_store::{Location, Locator};
use serde::{Deserialize, Serialize};

pub use self::images::ChatImage;
use self::messages::{Chat, OTHER_COLUMNS};
use self::model::ChatModel;
use self::template::{Rendered, Template};
use super::TokenOptions;
use super::cells::Cells;
use crate::write::pack::formats::pieces::{FileKind, SourceFile};
use crate::write::tokenizer::{Tokenizer, TokenizerFile};

const USUAL_IMAGE_COLUMNS: [&str; 2] = ["images", "image"];
/// The chat that is shown is cut after this many characters.
const SHOWN_CHARACTERS: usize = 4000;

/// All that decides how a row becomes a chat.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChatRecipe {
    pub column: String,
    image_columns: Vec<String>,
    /// The folder that the paths of images count from, if that is not the folder of their table.
    image_root: Option<String>,
    tokenizer: TokenizerFile,
    model: ChatModel,
}

pub struct EncodedChat {
    pub ids: Vec<u32>,
    /// Has 1 for each token that is learnt.
    pub mask: Vec<u8>,
    pub images: Vec<ChatImage>,
}

pub struct ChatEncoder<'a> {
    recipe: &'a ChatRecipe,
    tokenizer: Tokenizer,
    template: Template,
    tool_template: Option<Template>,
    image_root: Option<Location>,
}

impl ChatRecipe {
    pub fn new(
        column: &str,
        file: &Location,
        tokenizer: TokenizerFile,
        options: &TokenOptions,
        locator: &mut Locator,
    ) -> Result<Self> {
        let mut locate = |given: &Option<String>| given.as_ref().map(|it| locator.parse(it)).transpose();
        let model = ChatModel::read(file, &tokenizer.load()?, locate(&options.chat_template)?.as_ref())?;
        let image_columns = match options.image_column.as_deref() {
            Some("none") => Vec::new(),
            Some(column) => vec![column.into()],
            None => USUAL_IMAGE_COLUMNS.map(String::from).into(),
        };
        let image_root = locate(&options.image_root)?.map(|root| root.private_name());
        Ok(Self { column: column.into(), image_columns, image_root, tokenizer, model })
    }

    pub fn image_token(&self) -> Option<u32> {
        self.model.image_token
    }

    pub fn takes_images(&self) -> bool {
        self.image_token().is_some()
    }

    /// Lists the columns that matter. A row need not have any but the first.
    pub fn to_read(&self) -> Vec<String> {
        let named = [&self.column].into_iter().chain(&self.image_columns).cloned();
        named.chain(OTHER_COLUMNS.map(String::from)).collect()
    }
}

impl<'a> ChatEncoder<'a> {
    pub fn new(recipe: &'a ChatRecipe, locator: &mut Locator) -> Result<Self> {
        let (tokenizer, model) = (recipe.tokenizer.load()?, &recipe.model);
        let added = tokenizer.added_tokens();
        let compile = |source: &String| Template::new(source, model.variables.clone(), &added);
        Ok(Self {
            template: compile(&model.template)?,
            tool_template: model.tool_template.as_ref().map(compile).transpose()?,
            image_root: recipe.image_root.as_ref().map(|root| locator.parse(root)).transpose()?,
            tokenizer,
            recipe,
        })
    }

    fn take(&self, cells: &mut Cells, file: &SourceFile) -> Result<(Rendered, Vec<ChatImage>)> {
        let recipe = self.recipe;
        let is_padded = matches!(file.kind, FileKind::Parquet);
        let mut chat = Chat::take(cells, &recipe.column, recipe.takes_images(), is_padded)?;
        let of_column = images::take(cells, &recipe.image_columns)?;
        ensure!(
            recipe.takes_images() || (of_column.is_empty() && chat.images.is_empty()),
            Usage,
            "it has images, and the files beside the tokenizer name no image token; give --tokenizer the whole folder of \
             a vision-language model, with its config.json, or leave a column of images out with --image-column none"
        );
        let root = self.image_root.clone().unwrap_or_else(|| file.location.split().0);
        let images = images::load_all(std::mem::take(&mut chat.images), of_column, &root)?;
        let for_tools = self.tool_template.as_ref().filter(|_| chat.arguments.contains_key("tools"));
        let mut rendered = for_tools.unwrap_or(&self.template).render(chat)?;
        if let Some((written, wanted)) = &recipe.model.image_text {
            let moved = |at: usize| {
                at + rendered.text[..at].matches(written).count() * (wanted.len() - written.len())
            };
            rendered.learnt = rendered.learnt.iter().map(|it| moved(it.start)..moved(it.end)).collect();
            rendered.text = rendered.text.replace(written, wanted);
        }
        Ok((rendered, images))
    }

    /// Takes a chat and its images out of a row, and tokenises it.
    pub fn encode(&self, cells: &mut Cells, file: &SourceFile) -> Result<EncodedChat> {
        let (Rendered { text, learnt }, images) = self.take(cells, file)?;
        let model = &self.recipe.model;
        // A processor adds the tokenizer's start token unless the template has written it. A tokenizer alone never does.
        let start = model.variables.get("bos_token").and_then(|it| it.as_str());
        let is_framed = self.recipe.takes_images() && !start.is_some_and(|it| text.starts_with(it));
        let (ids, places) = self.tokenizer.encode_with_places(&text, is_framed)?;
        let mut spans = learnt.iter().peekable();
        let is_learnt = |(&id, (start, end)): (&u32, (usize, usize))| {
            while spans.next_if(|span| start >= span.end).is_some() {}
            u8::from(spans.peek().is_some_and(|span| end > span.start) && Some(id) != model.image_token)
        };
        let mask: Vec<u8> = ids.iter().zip(places).map(is_learnt).collect();
        let placeholders = ids.iter().filter(|&&id| Some(id) == model.image_token).count();
        ensure!(
            placeholders == images.len(),
            Data,
            "it has {}, but the template has given it {}; put images only in the user's messages, and do not write \
             the model's image token in a text",
            count(images.len() as u64, "image"),
            count(placeholders as u64, "placeholder")
        );
        ensure!(
            mask.contains(&1),
            Data,
            "none of its tokens is the assistant's, so there is nothing to learn"
        );
        Ok(EncodedChat { ids, mask, images })
    }

    /// Returns the first good chat among these rows, with its learnt tokens marked. Bad rows are left for the pack itself
    /// to report, unless all rows would fail alike.
    pub fn show_first(&self, rows: Vec<(&SourceFile, Cells)>) -> Result<Vec<String>> {
        for (file, mut cells) in rows {
            let chat = match self.encode(&mut cells, file) {
                Ok(chat) => chat,
                Err(error) if error.kind() == Kind::Data => continue,
                Err(error) => return Err(error.at(&file.location)),
            };
            let (mut text, mut ids) = (String::new(), &chat.ids[..]);
            for run in chat.mask.chunk_by(PartialEq::eq) {
                let piece = self.tokenizer.decode(ids.split_off(..run.len()).expect("each id has a flag"))?;
                text += &if run[0] == 1 { format!("⟦{piece}⟧") } else { piece };
            }
            if let Some((at, _)) = text.char_indices().nth(SHOWN_CHARACTERS) {
                text.replace_range(at.., "…");
            }
            let lines = text.lines().map(|line| format!("    {line}"));
            return Ok(["  in this chat, the tokens between ⟦ and ⟧ are learnt:".into()]
                .into_iter()
                .chain(lines)
                .collect());
        }
        Ok(Vec::new())
    }
}

/// Refuses the flags for chats without `--chat-column`, and those for other documents with it.
pub fn check_flags(tokens: &TokenOptions, has_text_column: bool) -> Result<()> {
    let for_chats = [
        ("--chat-template", tokens.chat_template.is_some()),
        ("--image-column", tokens.image_column.is_some()),
        ("--image-root", tokens.image_root.is_some()),
    ];
    let for_others = [
        ("--text-column", has_text_column),
        ("--tokens-column", tokens.tokens_column.is_some()),
        ("--mask-column", tokens.mask_column.is_some()),
        ("--special-tokens", tokens.special_tokens.is_some()),
        ("--end-token", tokens.end_token.is_some()),
        ("--dtype", tokens.dtype.is_some()),
    ];
    let first =
        |flags: &[(&'static str, bool)]| flags.iter().find(|(_, is_given)| *is_given).map(|&(flag, _)| flag);
    match (&tokens.chat_column, first(&for_chats), first(&for_others)) {
        (None, Some(flag), _) => Err(error!(Usage, "{flag} is for chats; give --chat-column too")),
        (Some(_), _, Some(flag)) => {
            Err(error!(Usage, "the chat template decides a chat's tokens; leave out {flag}"))
        }
        _ => Ok(()),
    }
}
