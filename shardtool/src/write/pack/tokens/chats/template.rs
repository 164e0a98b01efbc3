//! Applies a chat template, and finds the parts of the text that the assistant writes.

use std::ops::Range;

use loader_base::text::excerpt;
use loader_base::{Result, ensure, error};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::jinja::{self, BLOCK_END, BLOCK_START};
use super::messages::{Chat, is_answer};

const QUESTION: &str = "FirstQuestion";
const ANSWER: &str = "FirstAnswer";
/// This noncharacter is put at the start of a message, to find where the message is in the text.
const MARK: char = '\u{fdd2}';
const ADVICE: &str =
    "give --chat-template a template that has {% generation %} around each answer and its end token";

pub struct Template {
    environment: Environment<'static>,
    /// The names of the tokenizer's special tokens, such as `bos_token`.
    variables: Map<String, Value>,
    takes_text: bool,
    takes_parts: bool,
    /// If the template has no `{% generation %}`, the token that ends an earlier answer, and the spaces after that.
    closing: Option<(String, String)>,
}

pub struct Rendered {
    pub text: String,
    /// The bytes of the text that are learnt, in order.
    pub learnt: Vec<Range<usize>>,
}

fn common_prefix(one: &str, other: &str) -> usize {
    one.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

/// Returns the first text of a message.
fn first_text(message: &mut Value) -> Option<&mut String> {
    let text = match message.get_mut("content")? {
        Value::Array(parts) => parts.iter_mut().find_map(|part| part.get_mut("text"))?,
        text => text,
    };
    if let Value::String(text) = text { Some(text) } else { None }
}

fn without_marks(marked: &str) -> Rendered {
    let (mut text, mut learnt) = (String::with_capacity(marked.len()), Vec::new());
    for (number, piece) in marked.split([BLOCK_START, BLOCK_END]).enumerate() {
        learnt.extend((number % 2 == 1).then(|| text.len()..text.len() + piece.len()));
        text += piece;
    }
    Rendered { text, learnt }
}

impl Template {
    /// Compiles a template, and tries it on a short chat. `added` lists the tokenizer's added tokens.
    pub fn new(source: &str, variables: Map<String, Value>, added: &[String]) -> Result<Self> {
        let (environment, has_blocks) = jinja::compile(source).map_err(|cause| {
            error!(Usage, "the chat template cannot be read ({cause}); give another with --chat-template")
        })?;
        let mut template =
            Self { environment, variables, takes_text: true, takes_parts: true, closing: None };
        let turns = [
            ("user", QUESTION),
            ("assistant", ANSWER),
            ("user", "SecondQuestion"),
            ("assistant", "SecondAnswer"),
        ];
        let tried = |content: fn(&str) -> Value| {
            let messages = turns.map(|(role, text)| json!({"role": role, "content": content(text)}));
            let text = template.run(&messages, &Map::new(), false)?;
            // A template that knows only text prints a list of parts as it is.
            let is_right = turns.iter().all(|(_, it)| text.contains(it))
                && !text.contains("type\":")
                && !text.contains("type':");
            ensure!(is_right, Usage, "it does not give the text of each message");
            Ok(text)
        };
        let (with_text, with_parts) =
            (tried(|it| it.into()), tried(|it| json!([{"type": "text", "text": it}])));
        (template.takes_text, template.takes_parts) = (with_text.is_ok(), with_parts.is_ok());
        let text = with_text.or_else(|error| with_parts.map_err(|_| error)).map_err(|cause| {
            error!(
                Usage,
                "the chat template fails on a plain chat: {cause}; give another with --chat-template"
            )
        })?;
        if !has_blocks {
            let after = |word: &str| text.split_once(word).map_or("", |(_, rest)| rest);
            let first_token = |text: &str| {
                let found = added
                    .iter()
                    .filter(|it| !it.trim().is_empty())
                    .filter_map(|it| Some((text.find(it)?, it)));
                let (at, token) = found.min_by_key(|&(at, token)| (at, std::cmp::Reverse(token.len())))?;
                Some((
                    token.clone(),
                    text[at + token.len()..].chars().take_while(|it| it.is_whitespace()).collect(),
                ))
            };
            let between = after(ANSWER).split(turns[2].1).next().unwrap_or_default();
            template.closing = first_token(after(turns[3].1)).and(first_token(between));
            ensure!(
                template.closing.is_some(),
                Usage,
                "the chat template puts no special token after an answer, so it is not clear where the model must stop; {ADVICE}"
            );
        }
        Ok(template)
    }

    fn run(
        &self,
        messages: &[Value],
        arguments: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let fixed = json!({"tools": null, "documents": null, "add_generation_prompt": add_generation_prompt});
        let named = fixed.as_object().into_iter().flatten().chain(&self.variables).chain(arguments);
        let mut context: Map<String, Value> =
            named.map(|(name, value)| (name.clone(), value.clone())).collect();
        context.insert("messages".into(), messages.into());
        let text = self.environment.get_template(jinja::NAME).and_then(|it| it.render(Serde(&context)));
        text.map_err(|cause| error!(Data, "the chat template refuses it ({cause})"))
    }

    /// Gives a message's content the form that the template takes.
    fn adapt(&self, content: &mut Value) -> Result<()> {
        match content {
            Value::String(text) if !self.takes_text => *content = json!([{"type": "text", "text": text}]),
            Value::Array(parts) if !self.takes_parts => {
                let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
                *content = texts
                    .ok_or_else(|| error!(Data, "it has an image, and the chat template takes only text"))?
                    .into();
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns where the first message after this one that has any text begins in `whole`.
    fn start_of_next(&self, chat: &Chat, turn: usize, whole: &str) -> Option<usize> {
        let mut messages = chat.messages.clone();
        let mut texts = messages[turn + 1..].iter_mut().filter_map(first_text);
        let text = texts.find(|text| !text.trim().is_empty())?;
        text.insert(text.len() - text.trim_start().len(), MARK);
        let marked = self.run(&messages, &chat.arguments, false).ok()?;
        marked.find(MARK).filter(|&at| whole.starts_with(marked[..at].trim_end()))
    }

    /// Finds an answer in the text of the whole chat. It begins where the prompt for it would end.
    fn find_answer(
        &self,
        chat: &Chat,
        turn: usize,
        whole: &str,
        (token, spaces): &(String, String),
    ) -> Result<Range<usize>> {
        let unclear = || {
            error!(
                Data,
                "the chat template changes message {} once others follow it, so its tokens cannot be found; {ADVICE}",
                turn + 1
            )
        };
        let text_of =
            |count: usize, add_prompt| self.run(&chat.messages[..count], &chat.arguments, add_prompt);
        let prompt = text_of(turn, true)?;
        let start = common_prefix(&prompt, whole);
        // Some prompts end with the start of a thought, which an answer that has none lacks.
        if start < prompt.len() && start <= text_of(turn, false)?.len() {
            return Err(unclear());
        }
        let so_far = text_of(turn + 1, false)?;
        if so_far.len() > start && whole.starts_with(&so_far) {
            return Ok(start..so_far.len());
        }
        // Some templates write the last answer differently, for example with its reasoning.
        let limit = self.start_of_next(chat, turn, whole).ok_or_else(unclear)?;
        let is_ambiguous = chat.messages[turn].to_string().contains(token);
        let found = whole.get(start..limit).and_then(|it| it.find(token)).filter(|_| !is_ambiguous);
        let end = start + found.ok_or_else(unclear)? + token.len();
        Ok(start..end + common_prefix(spaces, &whole[end..]))
    }

    /// Refuses a chat that has the same text without a tool call, or with other words in a message of a rare role. Many
    /// templates pass over what they do not know.
    fn check_nothing_is_lost(&self, chat: &Chat, whole: &str) -> Result<()> {
        for (turn, message) in chat.messages.iter().enumerate() {
            let (mut changed, role) = (message.clone(), message["role"].as_str().unwrap_or_default());
            let lost = if changed.as_object_mut().and_then(|it| it.shift_remove("tool_calls")).is_some() {
                "the tool calls"
            } else if let Some(text) =
                first_text(&mut changed).filter(|it| !it.is_empty() && !["user", "assistant"].contains(&role))
            {
                text.insert(0, MARK);
                "the text"
            } else {
                continue;
            };
            let messages = [&chat.messages[..turn], &[changed], &chat.messages[turn + 1..]].concat();
            ensure!(
                !self.run(&messages, &chat.arguments, false).is_ok_and(|it| without_marks(&it).text == whole),
                Data,
                "the chat template leaves out {lost} of message {}, whose role is {role}; change the chat, or give \
                 another template with --chat-template",
                turn + 1
            );
        }
        Ok(())
    }

    pub fn render(&self, mut chat: Chat) -> Result<Rendered> {
        let holds_marks = |message: &&Value| message.to_string().contains([BLOCK_START, BLOCK_END, MARK]);
        if let Some(message) = chat.messages.iter().find(holds_marks) {
            return Err(error!(
                Data,
                "{} holds a noncharacter such as U+FDD0; remove it",
                excerpt(&message.to_string())
            ));
        }
        chat.messages.iter_mut().try_for_each(|message| self.adapt(&mut message["content"]))?;
        let mut rendered = without_marks(&self.run(&chat.messages, &chat.arguments, false)?);
        self.check_nothing_is_lost(&chat, &rendered.text)?;
        let answers: Vec<usize> =
            (0..chat.messages.len()).filter(|&turn| is_answer(&chat.messages[turn])).collect();
        let has_weight = |turn: usize| chat.messages[turn]["weight"].as_f64() != Some(0.0);
        if let Some(closing) = &self.closing {
            // Nothing prompts an answer that opens a chat.
            let wanted = answers.iter().filter(|&&turn| turn > 0 && has_weight(turn));
            let found = wanted.map(|&turn| self.find_answer(&chat, turn, &rendered.text, closing));
            rendered.learnt = found.collect::<Result<_>>()?;
        } else if !answers.iter().all(|&turn| has_weight(turn)) {
            ensure!(
                rendered.learnt.len() == answers.len(),
                Data,
                "it has an answer of weight 0, but the template does not have one generation block for each answer"
            );
            let mut turns = answers.iter();
            rendered.learnt.retain(|_| turns.next().is_some_and(|&turn| has_weight(turn)));
        }
        Ok(rendered)
    }
}
