//! Encodes the text of one document, with one start token and one end token, however the text was written.

use foldhash::HashSet;
use loader_base::Result;
use serde::{Deserialize, Serialize};

use crate::write::tokenizer::{Tokenizer, TokenizerFile};

/// What the name of a special token inside a text becomes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SpecialTokens {
    /// It is encoded as any other text.
    Text,
    /// It becomes that token, as it must in a chat that a template has been applied to.
    Parse,
}

impl SpecialTokens {
    pub fn parse(word: &str) -> Result<Self> {
        serde_json::from_value(word.into()).map_err(|_| loader_base::error!(Usage, "give parse or text"))
    }
}

pub struct TextEncoder {
    tokenizer: Tokenizer,
    /// The same tokenizer, but blind to special tokens. It is `None` if those are parsed.
    literal: Option<Tokenizer>,
    /// The tokens that the tokenizer puts before and after every text.
    frame: [Vec<u32>; 2],
    special: HashSet<u32>,
    /// The tokens that a text may begin with, and those that it may end with, in any case.
    edges: [Vec<u32>; 2],
    end_token: Option<u32>,
}

impl TextEncoder {
    pub fn new(file: &TokenizerFile, special_tokens: SpecialTokens, end_token: Option<u32>) -> Result<Self> {
        let tokenizer = file.load()?;
        let frame = tokenizer.frame()?;
        let starts = frame[0].iter().copied().chain(tokenizer.start_token()).collect();
        let ends = frame[1].iter().copied().chain(end_token).collect();
        Ok(Self {
            literal: (special_tokens == SpecialTokens::Text)
                .then(|| tokenizer.without_special_tokens())
                .transpose()?,
            special: tokenizer.special_ids().collect(),
            edges: [starts, ends],
            tokenizer,
            frame,
            end_token,
        })
    }

    /// Divides a text into the start token that it begins with, the rest, and the end token that it ends with.
    fn split_edges<'a>(&self, text: &'a str) -> (Option<u32>, &'a str, Option<u32>) {
        let names =
            |edge: usize| self.edges[edge].iter().filter_map(|&id| Some((id, self.tokenizer.token_of(id)?)));
        let special = |(id, _): &(u32, String)| self.special.contains(id);
        let start = names(0)
            .filter(special)
            .find_map(|(id, name)| Some((id, text.trim_start().strip_prefix(&name)?)));
        let text = start.map_or(text, |(_, rest)| rest);
        let end =
            names(1).filter(special).find_map(|(id, name)| Some((id, text.trim_end().strip_suffix(&name)?)));
        (start.map(|(id, _)| id), end.map_or(text, |(_, rest)| rest), end.map(|(id, _)| id))
    }

    /// Returns whether a text looks as if a chat template had been applied to it.
    ///
    /// Such a text has special tokens inside, and also one at either end. A web page only mentions them.
    pub(crate) fn is_templated(&self, text: &str) -> Result<bool> {
        let is_special = |id: &u32| self.special.contains(id);
        let ids = self.tokenizer.encode(text.trim())?;
        let is_framed = ids.first().is_some_and(is_special) || ids.last().is_some_and(is_special);
        Ok(is_framed && self.tokenizer.encode(self.split_edges(text).1)?.iter().any(is_special))
    }

    /// Returns the document's ids, or nothing if it has no tokens but those that start and end it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (start, inner, end) = self.split_edges(text);
        // Spaces outside the start and end tokens would otherwise bring a second of each.
        let text = if start.is_some() { text.trim_start() } else { text };
        let mut ids = self.tokenizer.encode(if end.is_some() { text.trim_end() } else { text })?;
        let edge_count = usize::from(start.is_some()) + usize::from(end.is_some());
        if ids.len() <= edge_count {
            return Ok(Vec::new());
        }
        if let Some(literal) = &self.literal
            && ids.iter().filter(|id| self.special.contains(id)).count() > edge_count
        {
            ids = start.into_iter().chain(literal.encode(inner)?).chain(end).collect();
        }

        let [before, after] = &self.frame;
        if !ids.starts_with(before) {
            ids.splice(..0, before.iter().copied());
        }
        if !ids.ends_with(after) {
            ids.extend(after);
        }
        ids.extend(self.end_token.filter(|end| ids.last() != Some(end)));
        Ok(ids)
    }
}
