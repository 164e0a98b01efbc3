//! Sets up MiniJinja so that a chat template gives the text that it gives under transformers.

use std::io;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::Formatter;

/// These noncharacters stand around the output of a `{% generation %}` block.
pub const BLOCK_START: char = '\u{fdd0}';
pub const BLOCK_END: char = '\u{fdd1}';
pub const NAME: &str = "chat template";
/// A template is code from a model's repository, so it is stopped after this many instructions.
const FUEL: u64 = 100_000_000;

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Writes JSON as Python's `json.dumps` does.
struct PythonJson {
    indent: Option<usize>,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
    ensure_ascii: bool,
    depth: usize,
    has_items: bool,
}

impl PythonJson {
    fn new_line<W: ?Sized + io::Write>(&self, out: &mut W) -> io::Result<()> {
        self.indent.map_or(Ok(()), |indent| write!(out, "\n{}", " ".repeat(indent * self.depth)))
    }

    fn open<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn close<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.has_items, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for PythonJson {
    fn begin_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.has_items = true;
        out.write_all(if is_first { b"" } else { self.separators[0].as_bytes() })?;
        self.new_line(out)
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.separators[1].as_bytes())
    }

    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
            Some((digits, power)) => write!(out, "{digits}e{power:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.ensure_ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent: Option<usize> = options.get("indent")?;
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| failure("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let (mut out, formatter) =
        (Vec::new(), PythonJson { indent, separators, ensure_ascii, depth: 0, has_items: false });
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut out, formatter)).map_err(failure)?;
    String::from_utf8(out).map_err(failure)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().map_err(failure)?.as_secs();
    let (now, mut text) =
        (chrono::DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default(), String::new());
    now.format(format).write_to(&mut text).map_err(failure)?;
    Ok(text)
}

/// Turns each `{% generation %}` block into a filter block. Returns `None` if the template has none.
fn with_marked_blocks(source: &str) -> Option<String> {
    let mut pieces = source.split("{%");
    let mut marked = pieces.next()?.to_owned();
    for piece in pieces {
        let tag = piece.split("%}").next().unwrap_or_default().trim_matches(['-', '+']).trim();
        marked += "{%";
        marked += &match tag {
            "generation" => piece.replacen(tag, "filter generation", 1),
            "endgeneration" => piece.replacen(tag, "endfilter", 1),
            _ => piece.into(),
        };
    }
    (marked != source).then_some(marked)
}

/// Returns an environment that holds the template under [`NAME`], and whether the template marks what is learnt.
pub fn compile(source: &str) -> Result<(Environment<'static>, bool), Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", to_json);
    environment.add_filter("generation", |text: &str| format!("{BLOCK_START}{text}{BLOCK_END}"));
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
    // Jinja reads every kind of line ending as a newline.
    let source = source.replace("\r\n", "\n");
    let marked = with_marked_blocks(&source);
    let has_blocks = marked.is_some();
    environment.add_template_owned(NAME, marked.unwrap_or(source))?;
    Ok((environment, has_blocks))
}
