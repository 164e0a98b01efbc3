//! Rows of whole chats with their images, for vision-language models.
//!
//! A stored chat has one placeholder token for each image, so the segments of a row are shorter than the row. The
//! placeholders are repeated when the row is decoded, in `codec/chats.rs`.

mod balancing;
mod layout;
mod sizing;

use std::sync::Arc;

use loader_base::{Result, ensure, text};
use loader_format::index::columns::BYTES;
use loader_format::measure::Medium;
use loader_format::{Digest, Digester};

use self::layout::{Layout, Packer};
pub use self::sizing::{NativeResolution, Sizing, Vision};
use super::tokens::packing::NOMINAL_ROW_BYTES;
use super::tokens::{LENGTHS, Method, RowOptions, TooLong, corpus, remembered};
use super::{RowCache, RowShape, Rows, Segment};
use crate::dataset::Dataset;

/// Returns the place of a member among its chat's images, if it has a name such as `0.jpg`.
pub fn image_number(extension: &str) -> Option<u32> {
    let (number, _) = extension.split_once('.')?;
    number.parse().ok().filter(|_| Medium::of(extension) == Some(Medium::Image))
}

/// Returns whether any sample has an image that belongs to a chat.
pub(super) fn has_images(dataset: &Dataset) -> bool {
    dataset.members_with(BYTES).into_iter().any(|member| image_number(member).is_some())
}

pub struct VisionRows {
    dataset: Arc<Dataset>,
    vision: Arc<Vision>,
    /// They name the extension of the tokens, whether or not the caller did.
    options: RowOptions,
    shape: RowShape,
    layout: Layout,
}

fn digest_on(dataset: Digest, options: &RowOptions, vision: &Vision) -> Digest {
    let Method::Packed { too_long } = options.method else { unreachable!("only Packed takes vision=") };
    let mut digester = Digester::default();
    digester.bytes("vision").digest(dataset).bytes(options.extension.as_deref().unwrap_or_default());
    digester.number(options.length).number(options.regroup).number(too_long as u64);
    match vision.sizing {
        Sizing::Fixed(tokens) => digester.number(tokens.into()),
        Sizing::Native(it) => {
            digester.number(it.multiple_of.into()).number(it.min_pixels).number(it.max_pixels)
        }
    };
    digester.finish()
}

impl VisionRows {
    pub fn new(dataset: Arc<Dataset>, options: &RowOptions, vision: Arc<Vision>) -> Result<Self> {
        options.check()?;
        ensure!(options.multiple_of() == 1, Usage, "rows with images take no multiple_of");
        let Method::Packed { too_long } = options.method else { unreachable!("only Packed takes vision=") };
        ensure!(
            too_long != TooLong::Split || !options.is_too_long_chosen,
            Usage,
            "a chat with images cannot be split over rows; give too_long=\"drop\" or \"truncate\""
        );
        let extension = corpus::checked_extension(&dataset, options.extension.as_deref())?;
        ensure!(
            !dataset.members_with(BYTES).contains(LENGTHS),
            Usage,
            "these samples hold several documents each, and no images; leave out vision=. A Blend can join such rows \
             with those that have images"
        );
        for tokenizer in dataset.catalogs().into_iter().filter_map(|catalog| catalog.tokenizer.as_ref()) {
            let (name, wanted) = (&tokenizer.name, vision.image_token);
            let stored = tokenizer.image_token.unwrap_or(wanted);
            ensure!(
                stored == wanted,
                Usage,
                "the chats were packed with {name}, whose image token is {stored}, but that of vision= is {wanted}; \
                 use one model for both"
            );
        }
        let options = &RowOptions { extension: Some(extension.clone()), ..options.clone() };
        let (length, digest) = (options.length, digest_on(dataset.digest(), options, &vision));
        let packer = Packer { dataset: &dataset, extension: &extension, vision: &vision, options, too_long };
        let layout = Layout(remembered::numbers(digest, || packer.lay_out().map(|layout| layout.0))?);
        let totals = layout.totals();
        ensure!(
            totals.rows > 0,
            Data,
            "every chat is longer than {length} tokens; raise that, or lower max_pixels"
        );
        if totals.long_chats > 0 {
            let fate = if too_long == TooLong::Drop { "leaves out" } else { "truncates" };
            let (long, all) = (totals.long_chats, text::count(dataset.samples(), "chat"));
            log::warn!("too_long {fate} {long} of {all}, which are longer than {length} tokens");
        }
        let shape = RowShape::Tokens { length, extension, multiple_of: 1 };
        Ok(Self { dataset, vision, options: options.clone(), shape, layout })
    }

    /// Returns the number of tokens that are in any row. A truncated chat counts as a whole row.
    pub fn tokens(&self) -> u64 {
        self.layout.totals().tokens
    }
}

impl Rows for VisionRows {
    fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    fn count(&self) -> u64 {
        self.layout.totals().rows
    }

    fn digest(&self) -> Digest {
        digest_on(self.dataset.digest(), &self.options, &self.vision)
    }

    fn before_append(&self, digest: Digest) -> Result<Option<Arc<dyn Rows>>> {
        let earlier =
            self.dataset.before_append(|it, _| digest_on(it, &self.options, &self.vision) == digest);
        earlier.map(|it| Ok(Arc::new(Self::new(it, &self.options, self.vision.clone())?) as _)).transpose()
    }

    fn shape(&self) -> &RowShape {
        &self.shape
    }

    fn segments(&self, row: u64, _: &mut RowCache, out: &mut Vec<Segment>) -> Result<()> {
        let segment = |(sample, tokens): (u64, u64)| {
            Segment::elements(sample, 0..tokens.min(self.options.length), tokens)
        };
        out.extend(self.layout.row(row).map(segment));
        Ok(())
    }

    fn nominal_size(&self) -> u64 {
        NOMINAL_ROW_BYTES
    }

    fn vision(&self) -> Option<&Arc<Vision>> {
        Some(&self.vision)
    }

    fn check_keeps_chats(&self, _mask: &str, _is_named: bool) -> Result<()> {
        Ok(())
    }
}
