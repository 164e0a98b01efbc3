//! A `tokenizer.json` of Hugging Face's tokenizers library: finding it, and what a manifest says of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::foreign;
use crate::format::{Digester, manifest};
use crate::store::{Location, Locator, net};
use crate::{Kind, Result, ensure, error};

const FILE_NAME: &str = "tokenizer.json";
/// The files beside it in which transformers names the end token, by priority.
const CONFIG_NAMES: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
const USUAL_END_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]"];
const MAX_FILE: u64 = 1 << 30;

/// A tokenizer as it travels to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct TokenizerFile {
    name: String,
    /// Without the settings that would cut, pad or randomise a document.
    json: String,
}

pub struct Tokenizer {
    name: String,
    inner: tokenizers::Tokenizer,
}

/// The file that `source` names: itself, or the one in a folder or a repository.
pub fn locate(source: &str, locator: &mut Locator) -> Result<Location> {
    let _net = net::lease();
    let location = locator.parse(source)?;
    let is_file = location.path().map_or_else(|| location.split().1.ends_with(".json"), |it| !it.is_dir());
    Ok(if is_file { location } else { location.join(FILE_NAME) })
}

fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

/// Nearly every such file has the same name, so its folder or repository tells more.
fn display_name(file: &Location) -> String {
    let (folder, name) = file.split();
    match folder.to_string().strip_prefix("hf://") {
        Some(repository) => format!("hf://{}", repository.split('@').next().unwrap_or(repository)),
        None if name == FILE_NAME => format!("{}/{name}", folder.split().1),
        None => name,
    }
}

impl TokenizerFile {
    pub fn read(file: &Location) -> Result<Self> {
        let _net = net::lease();
        let bytes = file.read(MAX_FILE).map_err(|error| match error.kind() {
            Kind::NotFound => {
                error!(NotFound, "{error}; a tokenizer is a {FILE_NAME}, its folder, or hf://OWNER/NAME")
            }
            _ => error,
        })?;
        let mut json = parse_json(&bytes).ok().filter(|json| json["model"].is_object()).ok_or_else(|| {
            error!(Data, "{file} is not a {FILE_NAME}; transformers writes one with `save_pretrained`")
        })?;
        json["truncation"] = Value::Null;
        json["padding"] = Value::Null;
        if let Some(dropout) = json["model"].get_mut("dropout") {
            *dropout = Value::Null;
        }
        Ok(Self { name: display_name(file), json: json.to_string() })
    }

    pub fn load(&self) -> Result<Tokenizer> {
        let name = self.name.clone();
        let refused = |cause: String| error!(Data, "the tokenizer {name} cannot be loaded: {cause}");
        let loaded = foreign(|| self.json.parse::<tokenizers::Tokenizer>());
        let inner = loaded.map_err(|it| refused(it.to_string()))?.map_err(|it| refused(it.to_string()))?;
        Ok(Tokenizer { name, inner })
    }
}

/// The end token that the files beside a tokenizer name. They say nothing of a file with another name.
fn configured_end_token(file: &Location) -> Result<Option<String>> {
    let (folder, name) = file.split();
    for config in CONFIG_NAMES.iter().filter(|_| name == FILE_NAME).map(|name| folder.join(name)) {
        let Some(bytes) = config.read_if_present(MAX_FILE)? else { continue };
        let json = parse_json(&bytes)
            .map_err(|cause| error!(Data, "{config} is not JSON ({cause}); fix it, or give --end-token"))?;
        let token = &json["eos_token"];
        if let Some(token) = token.as_str().or(token["content"].as_str()) {
            return Ok(Some(token.to_owned()));
        }
    }
    Ok(None)
}

impl Tokenizer {
    /// What a manifest says of it.
    pub fn describe(&self) -> manifest::Tokenizer {
        let vocabulary: BTreeSet<(u32, String)> =
            self.inner.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect();
        let mut digester = Digester::default();
        for (id, token) in &vocabulary {
            digester.number((*id).into()).bytes(token);
        }
        manifest::Tokenizer {
            name: self.name.clone(),
            digest: digester.finish(),
            // The ids may have gaps.
            vocabulary_size: vocabulary.last().map_or(0, |(id, _)| u64::from(*id) + 1),
            end_token: None,
        }
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub fn token_of(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The token that ends a document, given the file that the tokenizer was read from.
    pub fn find_end_token(&self, file: &Location) -> Result<u32> {
        const ADVICE: &str = "give --end-token with a token, its id, or none";
        let name = &self.name;
        if let Some(token) = configured_end_token(file)? {
            return self.id_of(&token).ok_or_else(|| {
                error!(
                    Usage,
                    "the tokenizer {name} lacks {token:?}, which its configuration ends with; {ADVICE}"
                )
            });
        }
        let added = self.inner.get_added_vocabulary().get_vocab();
        let usual: Vec<&str> = USUAL_END_TOKENS.into_iter().filter(|it| added.contains_key(*it)).collect();
        ensure!(
            !usual.is_empty(),
            Usage,
            "the tokenizer {name} does not say which token ends a document; {ADVICE}"
        );
        ensure!(
            usual.len() == 1,
            Usage,
            "the tokenizer {name} could end a document with any of {}; {ADVICE}",
            usual.join(", ")
        );
        Ok(added[usual[0]])
    }

    /// The ids of a text, with whatever the tokenizer itself puts around one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let refused = |cause: String| error!(Data, "the tokenizer cannot encode its text ({cause})");
        let encoded = foreign(|| self.inner.encode_fast(text, true)).map_err(|it| refused(it.to_string()))?;
        Ok(encoded.map_err(|it| refused(it.to_string()))?.get_ids().to_vec())
    }
}

/// What a manifest says of the tokenizer that `source` names.
pub fn describe(source: &str, locator: &mut Locator) -> Result<manifest::Tokenizer> {
    Ok(TokenizerFile::read(&locate(source, locator)?)?.load()?.describe())
}
