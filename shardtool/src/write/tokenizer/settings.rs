//! Applies the files beside a `tokenizer.json`, as transformers' `AutoTokenizer` does.
//!
//! Those files may add tokens. They also name a tokenizer class, and some classes build their own steps for splitting
//! text from the settings, whatever `tokenizer.json` says.

use loader_base::{Result, error};
use loader_store::Location;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::{FILE_NAME, MAX_FILE, parse_json};

/// The settings that each name one special token, in the order in which transformers adds those.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const TOKEN_LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
/// For models of other types, such as OLMo 2 and Phi-3, `AutoTokenizer` overrules the class that the settings name,
/// and uses `tokenizer.json` as it is.
const TYPES_THAT_USE_THEIR_CLASS: [&str; 28] = [
    "bart",
    "bert",
    "codegen",
    "dbrx",
    "distilbert",
    "electra",
    "falcon_mamba",
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "gptj",
    "llama",
    "longformer",
    "mamba",
    "mamba2",
    "mpt",
    "olmo",
    "olmoe",
    "opt",
    "phi",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "roberta",
    "rwkv",
    "starcoder2",
    "xlstm",
];

#[derive(Default)]
pub struct Settings {
    /// `tokenizer_config.json`, together with `special_tokens_map.json` if that still counts.
    values: Map<String, Value>,
    /// Tokens that are added to the vocabulary, with their ids.
    added: Vec<(u64, Value)>,
    model_type: Option<String>,
}

/// Returns the entries of a JSON file, or none if there is no such file.
pub fn read_object(file: &Location) -> Result<Map<String, Value>> {
    let Some(bytes) = file.read_if_present(MAX_FILE)? else { return Ok(Map::new()) };
    match parse_json(&bytes) {
        Ok(Value::Object(entries)) => Ok(entries),
        Ok(_) => Err(error!(Data, "{file} is not a JSON object; fix it")),
        Err(cause) => Err(error!(Data, "{file} is not JSON ({cause}); fix it")),
    }
}

/// Returns the text of a token. A token is written either as its text, or as an object with its text and flags.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| token[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let added = AddedToken::from(content(token)?, is_special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true));
    Some(added.normalized(flag("normalized").unwrap_or(!is_special)))
}

/// Returns the `ByteLevel` step of a pre-tokenizer, which may be a sequence of steps.
fn byte_level(step: &mut Value) -> Option<&mut Value> {
    if step["type"] == "ByteLevel" {
        return Some(step);
    }
    step.get_mut("pretokenizers")?.as_array_mut()?.iter_mut().find_map(byte_level)
}

impl Settings {
    /// Reads the files beside a tokenizer. They say nothing about a tokenizer file with another name than usual.
    pub fn beside(file: &Location) -> Result<Self> {
        let (folder, name) = file.split();
        if name != FILE_NAME {
            return Ok(Self::default());
        }
        let mut values = read_object(&folder.join("tokenizer_config.json"))?;
        let mut added: Vec<(u64, Value)> = match values.remove("added_tokens_decoder") {
            Some(Value::Object(tokens)) => {
                tokens.into_iter().filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect()
            }
            // Older releases of transformers kept the same facts in two further files.
            _ => {
                values.extend(read_object(&folder.join("special_tokens_map.json"))?);
                let tokens = read_object(&folder.join("added_tokens.json"))?.into_iter();
                tokens.filter_map(|(token, id)| Some((id.as_u64()?, token.into()))).collect()
            }
        };
        added.sort_by_key(|(id, _)| *id);
        let model = read_object(&folder.join("config.json"))?;
        let model_type = model.get("model_type").and_then(Value::as_str).map(String::from);
        Ok(Self { values, added, model_type })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    /// Returns the text of each special token that has a name, such as `bos_token`.
    pub fn named_tokens(&self) -> Map<String, Value> {
        let extra = self.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = self.values.iter().chain(extra).filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.clone(), content(token)?.into()))).collect()
    }

    pub fn token(&self, name: &str) -> Option<String> {
        content(self.values.get(name)?).map(String::from)
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.values.get(name)?.as_bool()
    }

    /// Returns the name of the class that builds the steps, such as `gpt2` for `GPT2TokenizerFast`.
    fn class(&self) -> Option<String> {
        let model_type = self.model_type.as_deref();
        model_type.is_none_or(|it| TYPES_THAT_USE_THEIR_CLASS.contains(&it)).then_some(())?;
        let named = self.values.get("tokenizer_class").and_then(Value::as_str);
        let class =
            named.map(|it| it.trim_end_matches("Fast").trim_end_matches("Tokenizer")).or(model_type)?;
        Some(class.to_lowercase().replace('_', ""))
    }

    /// Changes the steps of a parsed `tokenizer.json` to those that its class would build.
    pub(crate) fn apply_to_steps(&self, tokenizer: &mut Value) {
        let prefix_space = self.flag("add_prefix_space");
        let is_byte_level = byte_level(&mut tokenizer["pre_tokenizer"]).is_some();
        match self.class().as_deref().unwrap_or_default() {
            "gpt2" | "gptneox" | "roberta" | "bart" | "longformer" | "codegen" if is_byte_level => {
                tokenizer["pre_tokenizer"] = json!({
                    "type": "ByteLevel", "add_prefix_space": prefix_space == Some(true), "trim_offsets": true,
                });
            }
            "qwen2" => {
                if let Some(step) = byte_level(&mut tokenizer["pre_tokenizer"]) {
                    step["add_prefix_space"] = (prefix_space == Some(true)).into();
                }
            }
            "llama" if !is_byte_level => {
                let scheme = match (prefix_space, self.flag("legacy")) {
                    (Some(false), _) => "never",
                    (_, Some(true)) => "always",
                    _ => "first",
                };
                tokenizer["normalizer"] = Value::Null;
                tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
            }
            "bert" | "distilbert" | "electra" => {
                tokenizer["normalizer"] = json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": self.flag("tokenize_chinese_chars") != Some(false),
                    "strip_accents": self.flag("strip_accents"),
                    "lowercase": self.flag("do_lower_case") != Some(false),
                });
            }
            _ => {}
        }
    }

    /// Lists the tokens to add to a tokenizer, in order. `is_added` tells those that it has added already.
    pub(crate) fn tokens_to_add(&self, is_added: impl Fn(&str) -> bool) -> Vec<AddedToken> {
        let lists = TOKEN_LISTS.iter().filter_map(|name| self.values.get(*name));
        let listed = lists.flat_map(|list| {
            list.as_array().into_iter().flatten().chain(list.as_object().into_iter().flat_map(Map::values))
        });
        let named = NAMED_TOKENS.iter().filter_map(|name| self.values.get(*name));
        let special: Vec<&Value> = named.chain(listed).collect();
        let is_special = |token: &Value| special.iter().any(|it| content(it) == content(token));
        let is_new = |token: &Value| content(token).is_some_and(|it| !is_added(it));

        // An entry with flags overrules the tokenizer's own entry for that token.
        let added = self.added.iter().map(|(_, token)| token).filter(|it| it.is_object() || is_new(it));
        let mut tokens: Vec<AddedToken> = added.filter_map(|it| added_token(it, is_special(it))).collect();
        for token in special.iter().filter(|it| is_new(it)).filter_map(|it| added_token(it, true)) {
            if tokens.iter().all(|other| other.content != token.content) {
                tokens.push(token);
            }
        }
        tokens
    }
}
