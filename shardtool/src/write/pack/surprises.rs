//! Finds folders that would pack into another dataset than their owner is likely to expect.

use std::collections::BTreeSet;

use foldhash::HashMap;
use loader_base::{Result, ensure, text};
use loader_core::dataset::{source, splits};
use loader_fields::image;
use loader_format::measure::{SOUNDS, VIDEOS};
use memchr::memchr;

use super::input::{File, Input};
use super::plan::PlannedSample;
use super::{Keys, Labels, Options};

/// Folders with these names hold one part of each sample, and are no classes or splits.
const PART_FOLDERS: [&str; 8] =
    ["mask", "masks", "label", "labels", "annotation", "annotations", "captions", "depth"];
/// A source with more top folders than this holds classes, and no parallel trees.
const MAX_TREES: usize = 16;
/// The samples of each top folder whose namesakes are looked for in the others.
const PROBES: usize = 20;

/// Refuses a grouping that would silently mislabel samples, and warns of those that a loader would stop at.
pub fn check(input: &Input, samples: &[PlannedSample], options: &Options) -> Result<()> {
    // Shards, records and manifests of segments say themselves what a sample is.
    if input.is_sharded || input.has_records || matches!(options.labels, Labels::Segments(_)) {
        return Ok(());
    }
    // Whoever gives --keys has decided what a sample is.
    if options.keys == Keys::Auto {
        if !options.join {
            refuse_parallel_trees(input, samples, options)?;
        }
        refuse_two_images(input, samples, options)?;
    }
    warn_of_strays(input, samples, options);
    warn_of_nested_tars(input);
    point_out_labels(input, samples, options);
    Ok(())
}

/// Points out `--labels folder` if every sample is one image, sound or video, and they lie in several folders.
fn point_out_labels(input: &Input, samples: &[PlannedSample], options: &Options) {
    let is_bare = |sample: &PlannedSample| matches!(input.files_of(sample), [only] if is_medium(only));
    if !matches!(options.labels, Labels::None) || options.join || !samples.iter().all(is_bare) {
        return;
    }
    if let Some(folders) = class_folders(input.files.iter().map(|file| &*file.name)) {
        let top = text::name(split_key(&input.files[0]).0);
        let split =
            splits::of_folder(&top).filter(|_| options.split.is_none()).map(|it| format!(" --split {it}"));
        let split = split.unwrap_or_default();
        log::warn!(
            "the samples get no labels; if the folders {folders} are classes, add --labels folder{split}"
        );
    }
}

/// Lists the first few folders that these files are in, if they look like one folder for each class.
pub(crate) fn class_folders<'a>(names: impl Iterator<Item = &'a [u8]>) -> Option<String> {
    let mut folders = BTreeSet::new();
    for name in names {
        let top = || Some(&name[..memchr(b'/', name)?]);
        folders.insert(super::split::folder_in_split(name).or_else(top)?);
    }
    let is_class = |folder: &&[u8]| splits::of_folder(&text::name(folder)).is_none();
    (folders.len() > 1 && folders.iter().all(is_class))
        .then(|| text::first_few(folders.into_iter().map(text::name)))
}

/// Warns if every sample is a tar. ImageNet's training archive, for example, holds a tar for each class.
fn warn_of_nested_tars(input: &Input) {
    if !input.files.is_empty() && input.files.iter().all(|file| source::is_tar_name(&text::name(&file.name)))
    {
        log::warn!(
            "each sample is a whole tar, such as {}; to pack what those hold, extract each into a folder of its own",
            text::name(&input.files[0].name)
        );
    }
}

fn last_extension(file: &File) -> &[u8] {
    file.name.rsplit(|&byte| byte == b'.').next().unwrap_or_default()
}

fn is_among(name: &[u8], list: &[&str]) -> bool {
    list.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
}

fn is_medium(file: &File) -> bool {
    [&image::EXTENSIONS[..], &SOUNDS, &VIDEOS].iter().any(|list| is_among(last_extension(file), list))
}

/// Warns of samples without media, such as a `boxes.txt` in each folder of photos.
fn warn_of_strays(input: &Input, samples: &[PlannedSample], options: &Options) {
    let mut strays =
        samples.iter().map(|sample| input.files_of(sample)).filter(|files| !files.iter().any(is_medium));
    let Some(first) = strays.next() else { return };
    let count = 1 + strays.count();
    if 2 * count <= samples.len() && options.require.is_empty() {
        log::warn!(
            "{} will have no image, sound or video, unlike the others, such as {}; leave such files out with --exclude",
            text::count(count as u64, "sample"),
            text::name(&first[0].name)
        );
    }
}

/// Refuses a sample that seems to hold two unrelated images. `1.jpg` and `1.png` are a photo and its mask if every sample
/// has both, and otherwise two photos.
fn refuse_two_images(input: &Input, samples: &[PlannedSample], options: &Options) -> Result<()> {
    let images = |sample: &PlannedSample| {
        let mut images =
            input.files_of(sample).iter().filter(|it| is_among(&it.extension(), &image::EXTENSIONS));
        // Two files with one extension, as `1.jpg` and `1.JPG` are, make a bad sample and are reported as that.
        images
            .next()
            .zip(images.next())
            .filter(|(one, other)| !one.extension().eq_ignore_ascii_case(&other.extension()))
    };
    let mut pairs = samples.iter().filter(|sample| sample.files.len() > 1).filter_map(images);
    let Some((one, other)) = pairs.next() else { return Ok(()) };
    let count = 1 + pairs.count();
    ensure!(
        count == samples.len() && !matches!(options.labels, Labels::Folder),
        Usage,
        "{} and {} would become one sample with two images ({} in all); give --keys whole to make each file a \
         sample, or --keys last-dot to keep them together",
        text::name(&one.name),
        text::name(&other.name),
        text::count(count as u64, "such sample")
    );
    Ok(())
}

/// Returns a file's top folder, and its key under that.
fn split_key(file: &File) -> (&[u8], &[u8]) {
    let key = file.key();
    memchr(b'/', key).map_or((&[][..], key), |slash| (&key[..slash], &key[slash + 1..]))
}

/// Refuses folders that hold the parts of samples, such as `images/a.jpg` and `masks/a.png`.
fn refuse_parallel_trees(input: &Input, samples: &[PlannedSample], options: &Options) -> Result<()> {
    let first_file = |sample: &PlannedSample| &input.files_of(sample)[0];
    let folder_of = |sample: &PlannedSample| split_key(first_file(sample)).0;
    let trees: Vec<&[PlannedSample]> =
        samples.chunk_by(|one, next| folder_of(one) == folder_of(next)).take(MAX_TREES + 1).collect();
    if !(2..=MAX_TREES).contains(&trees.len()) {
        return Ok(());
    }
    // Classes and splits that number their files alike have namesakes too, but of the same kind.
    let are_parts = |one: &File, other: &File| {
        let is_other_kind = !last_extension(one).eq_ignore_ascii_case(last_extension(other));
        let are_classes = matches!(options.labels, Labels::Folder) && is_medium(one) && is_medium(other);
        (is_other_kind && !are_classes)
            || [one, other].iter().any(|it| is_among(split_key(it).0, &PART_FOLDERS))
    };
    for (position, tree) in trees.iter().enumerate() {
        let probes: HashMap<&[u8], &File> =
            tree.iter().take(PROBES).map(first_file).map(|file| (split_key(file).1, file)).collect();
        let later = trees[position + 1..].iter().copied().flatten().map(first_file);
        let namesakes = later.filter_map(|file| Some((*probes.get(split_key(file).1)?, file)));
        let pairs: Vec<_> = namesakes.filter(|(one, other)| are_parts(one, other)).collect();
        ensure!(
            2 * pairs.len() <= probes.len() || folder_of(&tree[0]).is_empty(),
            Usage,
            "{} and {} would become separate samples; give --join to make one sample of such files, or --keys \
             last-dot to keep them apart",
            text::name(&pairs[0].0.name),
            text::name(&pairs[0].1.name)
        );
    }
    Ok(())
}
