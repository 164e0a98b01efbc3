//! A `tokenizer.json` of Hugging Face's tokenizers library: finding it, and what a manifest says of it.

pub(crate) mod settings;

use std::collections::BTreeSet;

use loader_base::error::foreign;
use loader_base::{Kind, Result, ensure, error};
use loader_format::{Digester, manifest};
use loader_store::{Location, Locator, net};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::models::unigram::Unigram;
use tokenizers::{ModelWrapper, Offsets};

use self::settings::Settings;

const FILE_NAME: &str = "tokenizer.json";
const USUAL_END_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]"];
const NONCHARACTER: char = '\u{10ffff}';
const MAX_FILE: u64 = 1 << 30;

/// A tokenizer as it travels to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct TokenizerFile {
    name: String,
    /// The text of `tokenizer.json`, without the settings that would truncate, pad or randomise a document.
    json: String,
    /// The tokens that the files beside it add.
    added: Vec<tokenizers::AddedToken>,
    named: NamedTokens,
}

/// The special tokens that the files beside a tokenizer give a role.
#[derive(Clone, Serialize, Deserialize)]
struct NamedTokens {
    start: Option<String>,
    end: Option<String>,
    unknown: Option<String>,
}

#[derive(Clone)]
pub struct Tokenizer {
    name: String,
    named: NamedTokens,
    inner: tokenizers::Tokenizer,
}

/// Returns the file that `source` names: itself, or the one in a folder or a repository.
pub fn locate(source: &str, locator: &mut Locator) -> Result<Location> {
    let _net = net::lease();
    let location = locator.parse(source)?;
    let is_file = location.path().map_or_else(|| location.split().1.ends_with(".json"), |it| !it.is_dir());
    Ok(if is_file { location } else { location.join(FILE_NAME) })
}

fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

/// Returns a name for messages. Nearly every tokenizer file has the same name, so its folder or repository is used.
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
        let settings = Settings::beside(file)?;
        settings.apply_to_steps(&mut json);
        let own_added = || json["added_tokens"].as_array().into_iter().flatten();
        let added = settings.tokens_to_add(|token| own_added().any(|it| it["content"] == token));
        let unknown = settings.token("unk_token").or(json["model"]["unk_token"].as_str().map(String::from));
        let named =
            NamedTokens { start: settings.token("bos_token"), end: settings.token("eos_token"), unknown };
        Ok(Self { name: display_name(file), json: json.to_string(), added, named })
    }

    pub fn load(&self) -> Result<Tokenizer> {
        let name = self.name.clone();
        let refused = |cause: String| error!(Data, "the tokenizer {name} cannot be loaded: {cause}");
        let loaded = foreign(|| {
            let mut inner = self.json.parse::<tokenizers::Tokenizer>()?;
            inner.add_tokens(self.added.iter().cloned()).map(|_| inner)
        });
        let inner = loaded.map_err(|it| refused(it.to_string()))?.map_err(|it| refused(it.to_string()))?;
        Ok(Tokenizer { name, named: self.named.clone(), inner })
    }
}

impl Tokenizer {
    /// Returns the tokenizer's entry in a manifest.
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
            image_token: None,
        }
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn token_of(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub(crate) fn start_token(&self) -> Option<u32> {
        self.id_of(self.named.start.as_ref()?)
    }

    /// Returns the ids that control a model. The token for unknown text is not among them, unless it has another role.
    pub(crate) fn special_ids(&self) -> impl Iterator<Item = u32> {
        let NamedTokens { start, end, unknown } = &self.named;
        let unknown = unknown.as_ref().filter(|_| unknown != start && unknown != end);
        let added = self.inner.get_added_tokens_decoder().into_iter();
        added.filter(move |(_, token)| token.special && Some(&token.content) != unknown).map(|(id, _)| id)
    }

    /// Returns the tokens that were added to the model's vocabulary, whether or not they are marked as special.
    pub(crate) fn added_tokens(&self) -> Vec<String> {
        self.inner.get_added_vocabulary().get_vocab().keys().cloned().collect()
    }

    /// Returns a copy that encodes the name of a special token as it does any other text.
    pub(crate) fn without_special_tokens(&self) -> Result<Self> {
        let mut copy = self.clone();
        copy.inner.set_encode_special_tokens(true);
        // A Unigram model has those names among its own pieces, so there they get names that no text has.
        if let ModelWrapper::Unigram(model) = self.inner.get_model() {
            let refused = |cause| error!(Data, "the tokenizer {} cannot be loaded: {cause}", self.name);
            let mut model = serde_json::to_value(model).map_err(refused)?;
            for id in self.special_ids() {
                if let Some(piece) = model["vocab"].get_mut(id as usize) {
                    piece[0] = format!("{NONCHARACTER}{id}").into();
                }
            }
            copy.inner.with_model(Unigram::deserialize(&model).map_err(refused)?);
        }
        Ok(copy)
    }

    /// Returns the token that ends a document.
    pub(crate) fn find_end_token(&self) -> Result<u32> {
        const ADVICE: &str = "give --end-token with a token, its id, or none";
        let name = &self.name;
        if let Some(token) = &self.named.end {
            return self.id_of(token).ok_or_else(|| {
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

    /// Returns the ids that the tokenizer puts before every text, and those that it puts after.
    pub fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let text = tokenizers::Encoding::from_tokens(
            vec![tokenizers::Token::new(u32::MAX, String::new(), (0, 0))],
            0,
        );
        let framed = encoding(|| self.inner.post_process(text, None, true))?;
        let mut sides = framed.get_ids().split(|&id| id == u32::MAX);
        Ok([(); 2].map(|()| sides.next().unwrap_or_default().to_vec()))
    }

    /// Returns the ids of a text, without its [`frame`](Self::frame).
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(encoding(|| self.inner.encode_fast(text, false))?.get_ids().to_vec())
    }

    /// Returns the ids of a text, and where each token begins and ends in its bytes.
    pub(crate) fn encode_with_places(&self, text: &str, is_framed: bool) -> Result<(Vec<u32>, Vec<Offsets>)> {
        let encoded = encoding(|| self.inner.encode(text, is_framed))?;
        Ok((encoded.get_ids().to_vec(), encoded.get_offsets().to_vec()))
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        encoding(|| self.inner.decode(ids, false))
    }
}

fn encoding<T>(encode: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let refused = |cause: String| error!(Data, "the tokenizer cannot encode its text ({cause})");
    foreign(encode).map_err(|it| refused(it.to_string()))?.map_err(|it| refused(it.to_string()))
}

/// Returns what a manifest says of the tokenizer that `source` names.
pub fn describe(source: &str, locator: &mut Locator) -> Result<manifest::Tokenizer> {
    Ok(TokenizerFile::read(&locate(source, locator)?)?.load()?.describe())
}
