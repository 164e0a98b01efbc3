//! Finds the images of a chat: in a column, in files, or in `data:` URLs.

use base64::Engine;
use loader_base::text::{count, excerpt};
use loader_base::{Kind, Result, ensure, error};
use loader_format::in_place::Placement;
use loader_format::json;
use loader_format::measure::{Ends, Medium};
use loader_store::Location;
use serde_json::Value;

use crate::write::pack::formats::record::{self, Cell};
use crate::write::pack::tokens::cells::Cells;

const MAX_BYTES: u64 = 1 << 30;

pub struct ChatImage {
    pub extension: &'static str,
    pub bytes: Vec<u8>,
    /// Where those are in the source, if they stay there.
    pub placements: Vec<Placement>,
}

pub enum Source {
    Bytes(Vec<u8>, Vec<Placement>),
    /// A path or a URL.
    Named(String),
}

fn add_named(value: Value, column: &str, sources: &mut Vec<Source>) -> Result<()> {
    match value {
        _ if json::is_missing(&value) || value == "" => {}
        Value::String(name) => sources.push(Source::Named(name)),
        Value::Array(items) => items.into_iter().try_for_each(|item| add_named(item, column, sources))?,
        Value::Object(mut image) if image.contains_key("path") => {
            add_named(image["path"].take(), column, sources)?
        }
        _ => {
            let shown = excerpt(&json::to_string(&value));
            return Err(error!(
                Data,
                "its column {column:?} holds {shown}, and not images or their paths; fix it"
            ));
        }
    }
    Ok(())
}

/// Takes the images of these columns out of a row. The images of a list have the names `COLUMN_0`, `COLUMN_1` and so on.
pub fn take(cells: &mut Cells, columns: &[String]) -> Result<Vec<Source>> {
    let is_item = |rest: &str| rest.strip_prefix('_').is_some_and(|number| number.parse::<u32>().is_ok());
    let is_wanted = |name: &str| {
        columns
            .iter()
            .any(|column| name.strip_prefix(column).is_some_and(|rest| rest.is_empty() || is_item(rest)))
    };
    let mut sources = Vec::new();
    for (name, cell) in cells.extract_if(.., |(name, _)| is_wanted(name)) {
        match cell {
            Cell::Blob(bytes, _, placements) => sources.push(Source::Bytes(bytes, placements)),
            other => add_named(other.into_value(), &name, &mut sources)?,
        }
    }
    Ok(sources)
}

fn read(name: &str, root: &Location) -> Result<Vec<u8>> {
    if let Some((_, encoded)) = name.strip_prefix("data:").and_then(|it| it.split_once(";base64,")) {
        let decoded = base64::engine::general_purpose::STANDARD.decode(encoded.trim());
        return decoded.map_err(|cause| error!(Data, "a data: URL is damaged ({cause}); fix it"));
    }
    let path = name.strip_prefix("file://").unwrap_or(name);
    ensure!(
        !path.contains("://"),
        Data,
        "its image {} is a URL; download it, and give its path",
        excerpt(name)
    );
    let file = if path.starts_with('/') && root.path().is_some() {
        Location::local(path.as_ref())?
    } else {
        root.join(path)
    };
    file.read(MAX_BYTES).map_err(|error| match error.kind() {
        Kind::NotFound => error!(
            Data,
            "its image {file} does not exist; give the folder that paths count from as --image-root"
        ),
        _ => error,
    })
}

fn load(source: Source, number: usize, root: &Location) -> Result<ChatImage> {
    let (bytes, placements) = match source {
        Source::Bytes(bytes, placements) => (bytes, placements),
        Source::Named(name) => (read(&name, root)?, Vec::new()),
    };
    let extension = record::sniff(&bytes).or(bytes.starts_with(b"BM").then_some("bmp"));
    let measures = Medium::Image.describe(Ends::of(&bytes)).0;
    match (extension.filter(|it| loader_fields::image::is_image(it)), measures.width, measures.height) {
        (Some(extension), Some(1..), Some(1..)) => Ok(ChatImage { extension, bytes, placements }),
        _ => Err(error!(
            Data,
            "its image {} is damaged, or not JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF; replace it",
            number + 1
        )),
    }
}

/// Returns a chat's images in order. Those that its messages do not name themselves come from the column.
pub fn load_all(
    in_messages: Vec<Option<String>>,
    of_column: Vec<Source>,
    root: &Location,
) -> Result<Vec<ChatImage>> {
    // Some datasets keep a file's name in the message and its bytes in the column.
    let is_all_in_column = of_column.len() == in_messages.len();
    let named: Vec<_> = in_messages.into_iter().map(|it| it.filter(|_| !is_all_in_column)).collect();
    let places = named.iter().filter(|it| it.is_none()).count();
    ensure!(
        places == of_column.len(),
        Data,
        "it has {}, but its messages have {}; mark each with <image> or {{\"type\": \"image\"}}, and name their column \
         with --image-column",
        count(of_column.len() as u64, "image"),
        count(places as u64, "placeholder")
    );
    let mut of_column = of_column.into_iter();
    let sources = named.into_iter().filter_map(|it| it.map(Source::Named).or_else(|| of_column.next()));
    sources.enumerate().map(|(number, source)| load(source, number, root)).collect()
}
