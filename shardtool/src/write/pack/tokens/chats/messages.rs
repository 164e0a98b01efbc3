//! Reads a chat in OpenAI's or ShareGPT's form, and gives it the form that chat templates take.

use loader_base::text::excerpt;
use loader_base::{Result, ensure, error};
use loader_format::json;
use serde_json::{Map, Value, json};

use crate::write::pack::formats::record::Cell;
use crate::write::pack::tokens::cells::{Cells, take};

/// The columns that belong to a chat besides its messages and its images.
pub const OTHER_COLUMNS: [&str; 3] = ["system", "tools", "chat_template_kwargs"];
/// In ShareGPT's form, this stands in a text where an image goes.
const IMAGE_TAG: &str = "<image>";

pub struct Chat {
    pub messages: Vec<Value>,
    /// The template's other variables, such as `tools`.
    pub arguments: Map<String, Value>,
    /// For each image in the messages, the path or URL that it has there.
    pub images: Vec<Option<String>>,
}

pub fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

/// Parses a value that has been stored as the text of its JSON.
fn parsed(value: Value) -> Value {
    value.as_str().and_then(json::parse).filter(|it| it.is_array() || it.is_object()).unwrap_or(value)
}

/// Removes the nulls with which Parquet gives every object the keys of all the others.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(entries) => {
            entries.retain(|_, it| !it.is_null());
            entries.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}

fn object(value: Value, what: &str) -> Result<Map<String, Value>> {
    let Value::Object(mut entries) = value else {
        return Err(error!(Data, "{} is not {what}; fix it", excerpt(&json::to_string(&value))));
    };
    entries.retain(|_, it| !it.is_null());
    Ok(entries)
}

/// Turns a turn in ShareGPT's form into a message.
fn from_share_gpt(mut turn: Map<String, Value>) -> Result<Map<String, Value>> {
    let speaker = turn.shift_remove("role").or_else(|| turn.shift_remove("from"));
    let Some(Value::String(speaker)) = speaker else {
        return Err(error!(
            Data,
            "a message has neither a role nor a from; give each message a role and a content"
        ));
    };
    // OpenAI's older form has one call in place of a list.
    if let Some(call) = turn.shift_remove("function_call") {
        turn.insert("tool_calls".into(), json!([{"type": "function", "function": parsed(call)}]));
    }
    let has_calls = turn.get("tool_calls").is_some_and(|calls| *calls != json!([]));
    let content = turn.shift_remove("content").or_else(|| turn.shift_remove("value"));
    let mut content = content.or(has_calls.then(|| "".into())).ok_or_else(|| {
        error!(
            Data,
            "a message of {} has no content; give it one, as text or a list of parts",
            excerpt(&speaker)
        )
    })?;
    let role = match speaker.to_lowercase().as_str() {
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "assistant" => "assistant",
        "function_call" => {
            let calls = match parsed(std::mem::replace(&mut content, "".into())) {
                Value::Array(calls) => calls,
                call => vec![call],
            };
            let calls = calls.into_iter().map(|call| json!({"type": "function", "function": call}));
            turn.insert("tool_calls".into(), calls.collect());
            "assistant"
        }
        "observation" | "function_response" | "function" | "tool" => "tool",
        "system" => "system",
        "developer" => "developer",
        "ipython" => "ipython",
        // Many templates pass over a message whose role they do not know.
        _ => {
            return Err(error!(
                Data,
                "a message has the role {}; use system, user, assistant or tool",
                excerpt(&speaker)
            ));
        }
    };
    Ok([("role".into(), role.into()), ("content".into(), content)].into_iter().chain(turn).collect())
}

/// Parses the arguments of a message's tool calls, which OpenAI stores as text and templates take as an object.
fn parse_tool_calls(message: &mut Map<String, Value>) -> Result<()> {
    let Some(calls) = message.shift_remove("tool_calls").map(parsed).filter(|it| *it != json!([])) else {
        return Ok(());
    };
    let Value::Array(mut calls) = calls else {
        return Err(error!(Data, "a message's tool_calls is not a list; fix it"));
    };
    for call in &mut calls {
        let function = if call.get("function").is_some() { &mut call["function"] } else { call };
        ensure!(
            function["name"].is_string(),
            Data,
            "the tool call {} has no name; fix it",
            excerpt(&function.to_string())
        );
        function["arguments"] = parsed(function["arguments"].take());
    }
    message.insert("tool_calls".into(), calls.into());
    Ok(())
}

/// Divides a text at its image tags. The newline that sets a tag apart from the text goes with the tag.
fn split_at_tags(text: &str) -> Vec<Value> {
    let pieces: Vec<&str> = text.split(IMAGE_TAG).collect();
    let mut parts = Vec::new();
    for (number, mut piece) in pieces.iter().copied().enumerate() {
        if number > 0 {
            parts.push(json!({"type": "image"}));
            piece = piece.strip_prefix('\n').unwrap_or(piece);
        }
        if pieces[number + 1..] == [""] {
            piece = piece.strip_suffix('\n').unwrap_or(piece);
        }
        parts.extend((!piece.is_empty()).then(|| json!({"type": "text", "text": piece})));
    }
    parts
}

impl Chat {
    /// Gives a text's tags an image each. The result is `None` if it has no tags.
    fn tagged(&mut self, text: &str, has_tags: bool) -> Option<Vec<Value>> {
        let tags = text.matches(IMAGE_TAG).count();
        (has_tags && tags > 0).then(|| {
            self.images.extend(vec![None; tags]);
            split_at_tags(text)
        })
    }

    /// Gives one part of a message's content its usual form, and notes where its images are.
    fn parts_of(&mut self, part: Value, has_tags: bool) -> Result<Vec<Value>> {
        let part = Value::Object(object(part, "a part such as {\"type\": \"text\", \"text\": ...}")?);
        let source = ["image", "image_url", "url", "path"].iter().find_map(|key| part.get(key));
        match (part["type"].as_str(), source, &part["text"]) {
            (Some("image" | "image_url" | "input_image"), ..) | (None, Some(_), _) => {
                let named = source.and_then(|it| it.as_str().or(it["url"].as_str()).or(it["path"].as_str()));
                self.images.push(named.map(String::from));
                Ok(vec![json!({"type": "image"})])
            }
            (Some("text" | "input_text" | "output_text") | None, _, Value::String(text)) => {
                Ok(self.tagged(text, has_tags).unwrap_or_else(|| vec![json!({"type": "text", "text": text})]))
            }
            _ => Err(error!(
                Data,
                "the part {} is neither text nor an image; remove it",
                excerpt(&part.to_string())
            )),
        }
    }

    fn add(&mut self, turn: Value, has_tags: bool) -> Result<()> {
        let mut message =
            from_share_gpt(object(turn, "a message such as {\"role\": \"user\", \"content\": ...}")?)?;
        parse_tool_calls(&mut message)?;
        // Templates read a message's reasoning under either of two names.
        let reasoning =
            ["reasoning_content", "thinking", "reasoning"].iter().find_map(|key| message.get(*key));
        if let Some(reasoning) = reasoning.cloned() {
            message.entry("thinking").or_insert(reasoning.clone());
            message.insert("reasoning_content".into(), reasoning);
        }
        let is_tool = message["role"] == "tool";
        message["content"] = match message["content"].take() {
            Value::String(text) => self.tagged(&text, has_tags).map_or(text.into(), Value::Array),
            Value::Array(parts) => {
                let parts = parts.into_iter().map(|part| self.parts_of(part, has_tags));
                parts.collect::<Result<Vec<_>>>()?.concat().into()
            }
            result if is_tool => result,
            other => {
                return Err(error!(Data, "the content {} is not text; fix it", excerpt(&other.to_string())));
            }
        };
        self.messages.push(message.into());
        Ok(())
    }

    /// Takes a chat out of a row. With `has_tags`, an `<image>` in a text is an image. `is_padded` says that objects have
    /// nulls for the keys that they lack.
    pub fn take(cells: &mut Cells, column: &str, has_tags: bool, is_padded: bool) -> Result<Self> {
        let value_of = |cell: Cell| {
            let mut value = cell.into_value();
            if is_padded {
                remove_nulls(&mut value);
            }
            parsed(value)
        };
        let turns = match value_of(take(cells, column, "--chat-column")?) {
            Value::Array(turns) => turns,
            other => {
                let shown = excerpt(&json::to_string(&other));
                return Err(error!(
                    Data,
                    "its column {column:?} holds {shown}, and not a list of messages; fix it"
                ));
            }
        };
        let [system, tools, arguments] = OTHER_COLUMNS.map(|name| {
            let value = take(cells, name, "")
                .ok()
                .map(|cell| if name == "system" { cell.into_value() } else { value_of(cell) });
            value.filter(|it| !json::is_missing(it) && *it != "" && *it != json!([]))
        });
        let mut arguments = arguments
            .map(|it| object(it, "an object of chat_template_kwargs"))
            .transpose()?
            .unwrap_or_default();
        if let Some(tools) = tools {
            let Value::Array(tools) = tools else {
                return Err(error!(Data, "its tools are not a list; fix them"));
            };
            // ShareGPT lists the functions themselves.
            let wrapped = |tool: Value| {
                if tool.get("type").is_some() { tool } else { json!({"type": "function", "function": tool}) }
            };
            arguments.insert("tools".into(), tools.into_iter().map(parsed).map(wrapped).collect());
        }
        let mut chat = Self { messages: Vec::new(), arguments, images: Vec::new() };
        turns.into_iter().try_for_each(|turn| chat.add(turn, has_tags))?;
        if let Some(system) =
            system.filter(|_| chat.messages.first().is_some_and(|it| it["role"] != "system"))
        {
            chat.messages.insert(0, json!({"role": "system", "content": system}));
        }
        ensure!(
            chat.messages.iter().any(is_answer),
            Data,
            "it has no message of the assistant, so there is nothing to learn"
        );
        Ok(chat)
    }
}
