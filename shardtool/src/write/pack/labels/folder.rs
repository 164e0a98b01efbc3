//! Labels from the top folders, as torchvision's ImageFolder takes them.

use loader_base::{Result, ensure, text};
use memchr::memchr;

use super::Labelling;
use super::classes::{ClassOptions, Classes};
use crate::write::pack::input::{File, Input};
use crate::write::pack::plan::PlannedSample;
use crate::write::pack::{Packed, split};

fn class_folder(file: &File, is_in_splits: bool) -> Option<&[u8]> {
    let key = file.key();
    if is_in_splits { split::folder_in_split(key) } else { memchr(b'/', key).map(|slash| &key[..slash]) }
}

/// Returns the class folders, including empty ones, in the order of their names.
fn class_folders(input: &Input, is_in_splits: bool) -> Vec<&[u8]> {
    let mut folders: Vec<&[u8]> =
        input.files.iter().filter_map(|it| class_folder(it, is_in_splits)).collect();
    folders.dedup();
    let is_joined = input.files.iter().any(|file| file.key.start > 0);
    if !is_joined && !is_in_splits {
        folders.extend(input.top_folders.iter().map(Vec::as_slice));
    }
    folders.sort_unstable();
    folders.dedup();
    folders
}

/// Gives each sample its label, and drops those that are in no class.
pub(crate) fn by_folder(
    input: &Input,
    samples: &mut Vec<PlannedSample>,
    options: &ClassOptions,
    has_all_splits: bool,
    packed: &mut Packed,
) -> Result<Labelling> {
    // Where several splits are packed as one, the classes are the folders inside them.
    let in_splits = input.files.iter().filter(|file| class_folder(file, true).is_some()).count();
    let is_in_splits = has_all_splits && 2 * in_splits > input.files.len();
    let folders = class_folders(input, is_in_splits);
    ensure!(
        !folders.is_empty(),
        Data,
        "the source has no class folders; --labels folder needs ROOT/CLASS/FILE, so extract any tar that is one class into a folder"
    );
    let names: Vec<String> = folders.iter().map(|folder| text::name(folder).into_owned()).collect();
    if let ([only], false) = (&names[..], options.renumbers()) {
        log::warn!("{only} is the only class; if the labels are in a table, give that to --labels");
    }

    for sample in samples.iter_mut() {
        let folder = class_folder(&input.files_of(sample)[0], is_in_splits);
        sample.label =
            folder.and_then(|folder| folders.binary_search(&folder).ok()).map(|label| label as u32);
    }
    let loose: Vec<PlannedSample> = samples.extract_if(.., |sample| sample.label.is_none()).collect();
    if let Some(first) = loose.first() {
        let count = loose.iter().map(|sample| sample.files.len() as u64).sum();
        let name = text::name(&input.files_of(first)[0].name);
        log::warn!("left out {} in no class folder, such as {name}", text::count(count, "file"));
        packed.left_out += count;
    }

    let classes = Classes::named(names.clone(), options)?;
    let mut labels = Vec::new();
    for (position, name) in names.iter().enumerate() {
        // Two names that are not UTF-8 may be shown alike, and are still two classes.
        let number = if options.renumbers() { classes.number_of_name(name)? } else { position as i64 };
        labels.push(vec![("cls".into(), number.to_string().into_bytes())]);
    }
    Ok(Labelling { classes: classes.names, labels })
}
