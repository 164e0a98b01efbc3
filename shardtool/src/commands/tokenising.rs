//! The flags of `pack` about text and tokens.

use loader_format::Dtype;

use crate::write::pack::{SpecialTokens, TokenOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Text and tokens")]
pub struct Tokenising {
    /// Tokenise --text-column with this tokenizer.json, its folder, or hf://OWNER/NAME; with ids that exist, check
    /// them against it and record it
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<String>,
    /// Take a chat from this column, as OpenAI's messages or ShareGPT's conversations, and apply the chat template of
    /// --tokenizer
    #[arg(long, value_name = "COLUMN", requires = "tokenizer")]
    chat_column: Option<String>,
    /// Use this Jinja file in place of the model's own chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,
    /// The column with a chat's images, or with their paths [default: images or image]
    #[arg(long, value_name = "COLUMN|none")]
    image_column: Option<String>,
    /// The folder that the paths of a chat's images count from [default: that of the chat's file]
    #[arg(long, value_name = "FOLDER")]
    image_root: Option<String>,
    /// Take each document's ids from this column
    #[arg(long, value_name = "COLUMN")]
    tokens_column: Option<String>,
    /// With --tokens-column, the column that says which ids are learnt, by 0 and 1 or by labels with -100
    /// [default: labels, mask, completion_mask and their like, where they exist]
    #[arg(long, value_name = "COLUMN|none")]
    mask_column: Option<String>,
    /// What the name of a special token inside a text becomes: that token, or text [default: text, but a corpus of
    /// templated chats is refused]
    #[arg(long, value_name = "parse|text", value_parser = SpecialTokens::parse)]
    special_tokens: Option<SpecialTokens>,
    /// What ends each document, and what flat files are cut after [default: for both, the tokenizer's own]
    #[arg(long, value_name = "TOKEN|ID|none")]
    end_token: Option<String>,
    /// The type of the ids in flat files or in --tokens-column, such as uint16
    #[arg(long, value_name = "TYPE", value_parser = TokenOptions::parse_dtype)]
    dtype: Option<Dtype>,
    /// Make each document a sample, with its row's other columns as json
    #[arg(long)]
    separate: bool,
}

impl Tokenising {
    pub fn options(&self) -> TokenOptions {
        TokenOptions {
            tokenizer: self.tokenizer.clone(),
            chat_column: self.chat_column.clone(),
            chat_template: self.chat_template.clone(),
            image_column: self.image_column.clone(),
            image_root: self.image_root.clone(),
            tokens_column: self.tokens_column.clone(),
            mask_column: self.mask_column.clone(),
            special_tokens: self.special_tokens,
            end_token: self.end_token.clone(),
            dtype: self.dtype,
            separate: self.separate,
        }
    }
}
