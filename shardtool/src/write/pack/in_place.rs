//! Decides whether a source can be packed in place, and says beforehand what will be copied all the same.

use loader_base::{Result, ensure, error, text};
use loader_core::dataset::source;
use loader_format::manifest::is_inside;
use loader_store::{Location, Locator};

use super::Options;
use super::formats::pieces::Sources;
use super::formats::{Format, NamedFile};
use super::input::File;

/// Copying less than this is not worth a word.
const NOTICEABLE: u64 = 100_000_000;
/// A smaller file costs more to open than to read, so it is copied.
pub const SMALLEST_FILE: u64 = 250_000;

pub fn unsuitable(what: impl std::fmt::Display) -> loader_base::Error {
    error!(
        Usage,
        "only large files, binary values of Parquet, LeRobot datasets, and Megatron or flat token files can stay in \
         place, and not {what}; leave out --in-place"
    )
}

/// Returns the path of a loose file if it can stay in place.
pub fn name_in_place(file: &File) -> Option<&str> {
    str::from_utf8(&file.name).ok().filter(|name| file.size >= SMALLEST_FILE && is_inside(name))
}

/// Refuses loose files of which none could stay in place, or too much would be copied.
pub fn check_loose(files: &[File], root: &Location, options: &Options) -> Result<()> {
    let (smallest, small) =
        (text::size(SMALLEST_FILE), files.iter().filter(|file| name_in_place(file).is_none()));
    if small.clone().count() == files.len() {
        return Err(unsuitable(format_args!("the loose files of {root}, which are all under {smallest}")));
    }
    let copied = small.map(|file| file.size).sum();
    let reason = format!("files under {smallest} do not stay in place");
    report_copied(copied, copied >= NOTICEABLE, &reason, options)
}

fn report_copied(copied: u64, is_notable: bool, reason: &str, options: &Options) -> Result<()> {
    let (size, most) = (text::size(copied), options.most_copied.unwrap_or(u64::MAX));
    ensure!(copied <= most, Usage, "about {size} would have to be copied, since {reason}");
    if is_notable {
        log::warn!("about {size} will be copied, since {reason}");
    }
    Ok(())
}

/// Refuses files of which nothing could stay in place.
pub fn check_files(files: &[NamedFile], options: &Options) -> Result<()> {
    for (location, format, name) in files {
        match format {
            Format::Parquet if options.tokens.are_given() => {
                return Err(unsuitable("tokens that come from a column"));
            }
            Format::Parquet | Format::LeRobot | Format::Megatron | Format::Tokens => {}
            other => return Err(unsuitable(format_args!("{other} files such as {location}"))),
        }
        ensure!(
            is_inside(name) && !location.is_versioned(),
            Usage,
            "a shard cannot refer to {location}; name its latest version by a plain path, or leave out --in-place"
        );
    }
    let without_ranges = files.first().filter(|(first, ..)| matches!(first.has_ranges(), Ok(false)));
    without_ranges
        .map_or(Ok(()), |(file, ..)| Err(unsuitable(format_args!("{file}, whose server has no byte ranges"))))
}

/// Lets the values of these files stay where they are.
pub fn prepare(sources: &mut Sources, files: &[NamedFile], options: &Options) -> Result<()> {
    for (file, (_, _, name)) in sources.files.iter_mut().zip(files) {
        file.name_in_place = Some(name.clone());
    }
    let copied = sources.copied.bytes;
    let reason = match &sources.copied.codec {
        Some(codec) => format!(
            "values in pages that are compressed with {codec} cannot be read alone, unlike those with Snappy or none"
        ),
        None => "text, numbers and small values do not stay in place".into(),
    };
    let is_notable =
        sources.copied.codec.is_some() || (copied >= NOTICEABLE && copied >= sources.size() / 10);
    report_copied(copied, is_notable, &reason, options)
}

/// Returns the name under which a manifest in `folder` refers to `root`, if those who open it may follow that name.
pub fn stored_root(root: &Location, folder: &Location, locator: &mut Locator) -> Result<String> {
    let name = root.public_name();
    source::follow_absolute(folder, &name, locator).map_err(|_| {
        error!(Usage, "a dataset in {folder} may not refer to {root}; choose a local folder for it, or upload the source too")
    })?;
    if !root.signature().is_empty() {
        log::warn!(
            "the manifest does not keep the query of the source's URL, which may be secret; give it as the storage \
             option query when you open {folder}"
        );
    }
    Ok(name)
}
