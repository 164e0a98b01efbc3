//! Labels, which become members that no file stands behind.

use foldhash::HashMap;
use memchr::memchr;

use super::Packed;
use super::input::{File, Input};
use super::plan::Sample;
use crate::store::Location;
use crate::{Result, ensure, error, text};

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

impl Labelling {
    /// Numbers the classes as another dataset does, so that a split which lacks one keeps the others' labels.
    pub fn renumber(&mut self, known: &[String]) -> Result<()> {
        let own = self.classes.as_ref().filter(|_| !self.labels.is_empty());
        let own =
            own.ok_or_else(|| error!(Usage, "--classes-from needs --labels that are names, not numbers"))?;
        let numbers: HashMap<_, _> = known.iter().zip(0..).collect();
        for (_, label) in self.labels.iter_mut().flatten().filter(|(extension, _)| extension.ends_with("cls"))
        {
            let name = &own[text::name(label).parse::<usize>().expect("labels are class numbers")];
            let number: &u32 = numbers.get(name).ok_or_else(|| error!(Data, "the dataset of --classes-from has no class {name:?}; rename it, or leave it out with --exclude"))?;
            *label = number.to_string().into_bytes();
        }
        self.classes = Some(known.to_vec());
        Ok(())
    }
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

    let is_split = |folder: &[u8]| {
        ["train", "val", "valid", "validation", "test"]
            .iter()
            .any(|split| folder.eq_ignore_ascii_case(split.as_bytes()))
    };
    if let [one, other, ..] = folders.iter().filter(|folder| is_split(folder)).collect::<Vec<_>>()[..] {
        log::warn!(
            "{} and {} are taken as classes; if they are splits, pack each one by itself",
            text::name(one),
            text::name(other)
        );
    }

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
