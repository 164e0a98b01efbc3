//! Labels, which become members that no file stands behind.

use memchr::memchr;

use super::Packed;
use super::input::{File, Input};
use super::plan::Sample;
use crate::store::Location;
use crate::{Result, ensure, text};

#[derive(Clone)]
pub enum Labels {
    None,
    /// The top folders are classes, numbered in the order of their names.
    Folder,
    Table(Location),
}

/// The extensions and bytes that a label adds to a sample.
pub type Added = Vec<(std::borrow::Cow<'static, str>, Vec<u8>)>;

#[derive(Default)]
pub struct Labelling {
    pub classes: Option<Vec<String>>,
    pub labels: Vec<Added>,
}

fn top_folder(file: &File) -> Option<&[u8]> {
    memchr(b'/', file.key()).map(|slash| &file.key()[..slash])
}

/// Gives each sample its label, and drops those that are in no class.
pub fn by_folder(input: &Input, samples: &mut Vec<Sample>, packed: &mut Packed) -> Result<Labelling> {
    let joined = input.files.iter().any(|file| file.key.start > 0);
    let mut folders: Vec<&[u8]> = input.files.iter().filter_map(top_folder).collect();
    folders.dedup();
    folders.extend(input.top_folders.iter().filter(|_| !joined).map(Vec::as_slice));
    folders.sort_unstable();
    folders.dedup();
    ensure!(
        !folders.is_empty(),
        Data,
        "{} has no class folders; --labels folder needs ROOT/CLASS/FILE",
        input.root
    );

    let loose: Vec<Sample> = samples
        .extract_if(.., |sample| {
            let folder = top_folder(&input.files[sample.files.start as usize]);
            sample.label =
                folder.and_then(|folder| folders.binary_search(&folder).ok()).map(|class| class as u32);
            sample.label.is_none()
        })
        .collect();
    if let Some(first) = loose.first() {
        let count = loose.iter().map(|sample| sample.files.len() as u64).sum();
        let name = text::name(&input.files[first.files.start as usize].name);
        log::warn!("left out {} in no class folder, such as {name}", text::count(count, "file"));
        packed.left_out += count;
    }
    Ok(Labelling {
        labels: (0..folders.len())
            .map(|class| vec![("cls".into(), class.to_string().into_bytes())])
            .collect(),
        classes: Some(folders.iter().map(|folder| text::name(folder).into_owned()).collect()),
    })
}
