//! What the files beside a tokenizer say about chats: the templates, and the token that stands for an image.

use loader_base::{Result, error};
use loader_store::{Location, net};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::write::tokenizer::Tokenizer;
use crate::write::tokenizer::settings::{Settings, read_object};

const MAX_TEMPLATE: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct ChatModel {
    pub template: String,
    /// The template for chats that have tools, if that is another one.
    pub tool_template: Option<String>,
    /// The names of the special tokens, such as `bos_token`.
    pub variables: Map<String, Value>,
    pub image_token: Option<u32>,
    /// What the template writes for an image, and what the model's processor puts in its place before it tokenises.
    pub image_text: Option<(String, String)>,
}

fn read_text(file: &Location) -> Result<Option<String>> {
    let bytes = file.read_if_present(MAX_TEMPLATE)?;
    let text =
        bytes.map(String::from_utf8).transpose().map_err(|_| error!(Data, "{file} is not UTF-8; fix it"))?;
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').into()))
}

/// Returns a template from a setting, which is either one template or a list of named ones.
fn named(setting: &Value, name: &str) -> Option<String> {
    let listed = setting.as_array().and_then(|all| all.iter().find(|it| it["name"] == name));
    listed
        .map_or(setting.as_str().filter(|_| name == "default"), |it| it["template"].as_str())
        .map(String::from)
}

/// Returns the usual template and that for tools, from the files in which transformers looks for them.
fn templates(folder: &Location, settings: &Settings) -> Result<Option<(String, Option<String>)>> {
    if let Some(template) = read_text(&folder.join("chat_template.jinja"))? {
        return Ok(Some((template, read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?)));
    }
    let of_processor = read_object(&folder.join("chat_template.json"))?.remove("chat_template");
    let setting = of_processor.as_ref().or(settings.get("chat_template"));
    Ok(setting.and_then(|it| Some((named(it, "default")?, named(it, "tool_use")))))
}

impl ChatModel {
    /// `file` is the tokenizer's file, and `given` is a template to use in place of its own.
    pub fn read(file: &Location, tokenizer: &Tokenizer, given: Option<&Location>) -> Result<Self> {
        let _net = net::lease();
        let (folder, settings) = (file.split().0, Settings::beside(file)?);
        let (template, tool_template) = match given {
            Some(given) => (read_text(given)?.ok_or_else(|| error!(NotFound, "there is no file {given}; check the path"))?, None),
            None => templates(&folder, &settings)?.ok_or_else(|| {
                error!(Usage, "{folder} has no chat template; name the folder of an instruction-tuned model, or give --chat-template")
            })?,
        };
        let config = read_object(&folder.join("config.json"))?;
        let id = |name: &str| {
            let value =
                config.get(&format!("{name}_token_id")).or(config.get(&format!("{name}_token_index")));
            u32::try_from(value?.as_u64()?).ok()
        };
        let image_token = id("image").or_else(|| {
            // A model for text may share its tokenizer with one that takes images.
            let may_take_images = config.is_empty() || config.contains_key("vision_config");
            tokenizer.id_of(&settings.token("image_token").filter(|_| may_take_images)?)
        });
        let gemma_text = || {
            let [start, image, end] = [id("boi")?, image_token?, id("eoi")?].map(|id| tokenizer.token_of(id));
            Some((start.clone()?, format!("\n\n{}{}{}\n\n", start?, image?, end?)))
        };
        let image_text = config.get("model_type").filter(|it| *it == "gemma3").and_then(|_| gemma_text());
        Ok(Self { template, tool_template, variables: settings.named_tokens(), image_token, image_text })
    }
}
