//! Says what a source that cannot be opened holds, and which command makes a dataset of it.

use loader_base::{Error, error, text};
use loader_core::dataset::conversion::OtherSource;
use loader_core::dataset::source;
use loader_core::dataset::splits::{self, Split};
use loader_format::measure::Medium;
use loader_store::{Listed, Location};

use crate::write::pack::Format;
use crate::write::pack::surprises::class_folders;

const MAX_LISTING: u64 = 16 << 20;

pub struct Advice {
    /// The source as a command takes it.
    source: String,
    /// The start of the name of a folder for the result.
    stem: String,
    split: Option<String>,
}

/// Returns the error for a folder that `shardtool index` finds no tars in.
pub(crate) fn not_for_index(folder: &Location) -> Error {
    let files = if folder.is_web() { Vec::new() } else { folder.list(true).unwrap_or_default() };
    if Format::of_containers(&files) != Format::Parquet {
        return source::no_shards(folder, !files.is_empty());
    }
    let command = Advice::new(&OtherSource::Folder(folder.clone()), None, None).in_place("");
    error!(Usage, "{folder} holds Parquet and no tars; to index it, run {command}")
}

impl Advice {
    /// `written` is the source as the caller wrote it, if it is the only one.
    pub fn new(source: &OtherSource, written: Option<&str>, split: Option<&Split>) -> Self {
        let files = match source {
            OtherSource::Folder(folder) => std::slice::from_ref(folder),
            OtherSource::Files(files) => files,
        };
        let names = || files.iter().map(Location::public_name).collect::<Vec<_>>().join("::");
        let source = written.filter(|_| files.len() > 1).map_or_else(names, String::from);
        let named = if files.len() > 1 { files[0].split().0 } else { files[0].clone() }.to_string();
        let stem = named
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .and_then(|name| name.split(['.', '@', ':']).next());
        let split = split.map(|split| if let Split::One(name) = split { name.clone() } else { "all".into() });
        Self { stem: stem.filter(|it| !it.is_empty()).unwrap_or("data").into(), source, split }
    }

    fn command(&self, source: &str, suffix: &str, flags: &str) -> String {
        let folder = format!("{}-{suffix}", self.stem.trim_start_matches('-'));
        let split =
            self.split.as_ref().map(|it| format!(" --split {}", text::shell_word(it))).unwrap_or_default();
        let (source, word) = (text::shell_word(source), text::shell_word(&folder));
        format!("`shardtool pack {source} {word}{flags}{split}`, and then open {folder}")
    }

    /// Returns the command that indexes the source where it is, with further flags.
    pub fn in_place(&self, flags: &str) -> String {
        self.command(&self.source, "index", &format!(" --in-place{flags}"))
    }

    fn pack(&self, flags: &str) -> String {
        self.command(&self.source, "shards", flags)
    }

    /// Returns the error for a source that has files of this format, such as `example`.
    pub fn for_format(&self, format: Format, example: &Location) -> Error {
        match format {
            Format::JsonLines => error!(
                Data,
                "{example} is JSON Lines, which must be packed first; run {}; to train a language model on its text, \
                 add --tokenizer hf://OWNER/MODEL",
                self.pack("")
            ),
            Format::Files if example.to_string().ends_with(".arrow") => error!(
                Data,
                "{example} is Arrow, as `datasets` saves it; save it as Parquet with \
                 `datasets.load_from_disk(FOLDER).to_parquet(\"train.parquet\")`, and then open that"
            ),
            Format::Files => error!(
                Data,
                "{example} is a table or plain text, and not a dataset; if it has the labels of files, run `shardtool pack \
                 FOLDER {}-shards --labels {}`, and otherwise save it as Parquet",
                self.stem,
                text::shell_word(&example.to_string())
            ),
            _ => error!(
                Data,
                "{example} is a {format} file, which must be packed first; run {}",
                self.pack("")
            ),
        }
    }

    /// Returns the error for a folder with these files, most of which have this format.
    pub fn for_folder(&self, root: &Location, format: Format, files: &[Listed]) -> Error {
        let names = || files.iter().map(|file| text::name(&file.name));
        let is_example = |name: &str| {
            if format == Format::Files { name.ends_with(".arrow") } else { format.is_name(name) }
        };
        if let Some(example) = names().find(|name| is_example(name)) {
            return self.for_format(format, &root.join(&*example));
        }
        let Some(first) = names().next() else { return source::no_shards(root, false) };
        let is_medium = |name: &&[u8]| {
            matches!(
                Medium::of(&text::name(name).to_lowercase()),
                Some(Medium::Image | Medium::Audio | Medium::Video)
            )
        };
        let media = || files.iter().map(|file| &*file.name).filter(is_medium);
        let top_split = |name: &[u8]| splits::of_folder(text::name(name).split_once('/')?.0);
        let split = media().find_map(top_split).filter(|_| self.split.is_none()).map(|_| " --split train");
        let table =
            names().find(|name| ["metadata.csv", "metadata.jsonl", "metadata.parquet"].contains(&&**name));
        let (found, labels) = match (table, class_folders(media())) {
            (Some(table), _) => (
                format!("and the table {table}"),
                format!(" --labels {}", text::shell_word(&root.join(&*table).to_string())),
            ),
            (_, Some(folders)) => {
                (format!("in folders that look like classes ({folders})"), " --labels folder".into())
            }
            _ => (format!("such as {first}"), String::new()),
        };
        error!(
            Data,
            "{root} holds no shardline.json and no tar files, but {} {found}; run {}",
            text::count(files.len() as u64, "loose file"),
            self.pack(&(labels + split.unwrap_or_default()))
        )
    }

    /// Returns the error for a folder on a web server. If the server has a page that lists it, this names the files.
    pub fn for_web_folder(&self, root: &Location) -> Error {
        let page = root.read(MAX_LISTING).unwrap_or_default();
        let page = String::from_utf8_lossy(&page);
        let links =
            page.split("href=\"").skip(1).filter_map(|rest| rest.split('"').next()?.rsplit('/').next());
        let mut names: Vec<&str> = links.filter(|name| Format::of_name(name) != Format::Files).collect();
        names.sort_unstable();
        names.dedup();
        let Some(pattern) = brace_pattern(&names) else {
            return match page.is_empty() {
                true => source::no_shards(root, false),
                false => error!(
                    Data,
                    "{root} is a web page, and not a dataset; name the files, as in shard-{{000..127}}.tar"
                ),
            };
        };
        let pattern = format!("{}/{pattern}", root.to_string().trim_end_matches('/'));
        error!(
            Data,
            "{root} is a web server's list of a folder, which may change or leave files out; open {pattern} in its place, \
             or copy those with {}",
            self.command(&pattern, "shards", "")
        )
    }
}

/// Returns a pattern with braces that stands for these sorted names, if there are any.
fn brace_pattern(names: &[&str]) -> Option<String> {
    let (first, last) = (*names.first()?, *names.last()?);
    let shared = first.bytes().zip(last.bytes()).take_while(|(one, other)| one == other).count();
    let start = first.get(..shared)?.trim_end_matches(|it: char| it.is_ascii_digit());
    let number =
        |name: &'_ str| name[start.len()..].bytes().take_while(u8::is_ascii_digit).count() + start.len();
    let (low, high) = (&first[start.len()..number(first)], &last[start.len()..number(last)]);
    let range = format!("{start}{{{low}..{high}}}{}", &first[number(first)..]);
    Some(match names {
        [only] => (*only).into(),
        _ if source::expand_braces(&range).is_ok_and(|all| all == names) => range,
        _ => format!("{{{}}}", names.join(",")),
    })
}
