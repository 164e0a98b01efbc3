//! Sizes and names as people write and read them.

use std::borrow::Cow;

use bytesize::ByteSize;

use crate::{Result, error};

/// Reads a size such as `4096`, `256MB` or `1.5GiB`.
pub fn parse_size(text: &str) -> Result<u64> {
    match text.trim().parse::<ByteSize>() {
        Ok(size) if size.0 < 1 << 62 => Ok(size.0),
        _ => Err(error!(Usage, "{text:?} is not a size; write bytes, or text such as 256MB or 1GiB")),
    }
}

/// Writes a size in decimal units.
pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// Writes `1 sample` or `2 samples`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Returns a member's name or key, which may hold any bytes, for a message.
pub fn name(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

/// Returns whether a character can drive a terminal, or reorder the text around it.
pub fn is_unprintable(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes those characters, so that a name inside the text stays text.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let show = |c: char| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(show).collect::<String>().into()
}

/// Quotes one word of a command that a message tells the user to run.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    shlex::try_quote(word).unwrap_or(word.into())
}

/// Returns the start of some text, in quotes, for a message.
pub fn excerpt(text: &str) -> String {
    const LETTERS: usize = 60;
    let start: String = text.chars().take(LETTERS).collect();
    let rest = if start.len() < text.len() { "..." } else { "" };
    format!("\"{start}\"{rest}")
}

/// Returns the first few items, with commas between them.
pub fn first_few(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    const SHOWN: usize = 5;
    first_so_many(items, SHOWN)
}

pub fn first_so_many(items: impl IntoIterator<Item = impl std::fmt::Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    shown.join(", ") + if items.next().is_some() { ", ..." } else { "" }
}

/// Reads a setting that turns something on or off.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "y" | "on" => Some(true),
        "false" | "0" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}
