//! The flags of `pack` about text and tokens.

use loader_core::codec::Dtype;
use loader_core::write::pack::TokenOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Text and tokens")]
pub struct Tokenising {
    /// Tokenise --text-column with this tokenizer.json, its folder, or hf://OWNER/NAME; with ids that exist, check
    /// them against it and record it
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<String>,
    /// Take each document's ids from this column
    #[arg(long, value_name = "COLUMN")]
    tokens_column: Option<String>,
    /// Store this column, a 0 or 1 for each id, as mask.npy
    #[arg(long, value_name = "COLUMN")]
    mask_column: Option<String>,
    /// What ends each document, and what flat files are cut after [default: for text, the tokenizer's own]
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
            tokens_column: self.tokens_column.clone(),
            mask_column: self.mask_column.clone(),
            end_token: self.end_token.clone(),
            dtype: self.dtype,
            separate: self.separate,
        }
    }
}
