//! Writes samples as they come, in that order.

use std::sync::Arc;

use loader_base::{Result, ensure, error, text};
use loader_format::describe::{DescribedSample, describe};
use loader_format::index::IndexedShard;
use loader_format::manifest::Tokenizer;
use loader_format::sample::Layout;
use loader_format::values::{Value, Values, exact_float};
use loader_format::{Digest, chosen, name, tar};
use loader_store::Location;
use loader_store::net::{self, Net};

use super::addition::{Addition, Existing, WriterPart};
use super::coverage::{self, Coverage, LayerOptions};
use super::destination::{Description, Destination, WriteMode};
use super::shard::{Block, ShardFile};

/// Small samples are gathered up to this size, to save system calls.
const BLOCK: usize = 1 << 20;
const LAYER_ADVICE: &str = "replace it with overwrite=True";

pub struct WriterOptions {
    pub shard_size: u64,
    pub classes: Option<Vec<String>>,
    /// Paths into each sample's JSON.
    pub columns: Vec<String>,
    /// The tokenizer to record in the manifest. The writer does not use it.
    pub tokenizer: Option<Tokenizer>,
    pub existing: Existing,
    /// Ends the error about a dataset that is already there. It names the caller's own flag or keyword.
    pub overwrite_advice: &'static str,
    pub part: Option<WriterPart>,
    /// Makes the shards a layer. Samples must then have keys of its base, and come in that order.
    pub layer: Option<LayerOptions>,
}

impl Default for WriterOptions {
    fn default() -> Self {
        Self {
            shard_size: super::DEFAULT_SHARD_SIZE,
            classes: None,
            columns: Vec::new(),
            tokenizer: None,
            existing: Existing::Refuse,
            overwrite_advice: super::folder::OVERWRITE_ADVICE,
            part: None,
            layer: None,
        }
    }
}

enum WriteTarget {
    Whole(Destination, Description),
    Addition(Addition),
}

/// Writes samples into shards. They cannot be opened as a dataset until [`finish`](Self::finish) is called.
pub struct Writer {
    target: WriteTarget,
    coverage: Option<Coverage>,
    shard_size: u64,
    columns: Vec<String>,
    /// For each column, its type and the last value that decided which others it can hold.
    type_examples: Vec<Values>,
    shards: Vec<IndexedShard>,
    open: Option<ShardFile>,
    block: Block,
    layout: Layout,
    last_key: Vec<u8>,
    /// Set while a write is under way, so it stays set after one that failed.
    broken: bool,
    _net: Arc<Net>,
}

impl Writer {
    pub fn new(folder: &Location, mut options: WriterOptions) -> Result<Self> {
        let WriterOptions { shard_size, existing, overwrite_advice, .. } = options;
        ensure!(shard_size > 0, Usage, "shard_size must be more than 0");
        super::warn_of_shard_size(shard_size);
        let _net = net::lease();
        // A filter must not go by the base's old score where the loader gives a new one.
        if let Some(layer) = options.layer.as_ref().filter(|it| it.replace.iter().any(|it| it == "json")) {
            options.columns.extend(layer.base.base()?.chosen_names());
        }
        let coverage = options.layer.take().map(Coverage::new).transpose()?;
        if let Some(coverage) = &coverage {
            ensure!(
                existing != Existing::Append,
                Usage,
                "a layer cannot be appended to; write it again, or another"
            );
            coverage::check_folder(coverage.base(), folder, existing == Existing::Replace, LAYER_ADVICE)?;
        }
        let layer_of = coverage.as_ref().map(|it| coverage::layer_base(it.base()));
        options.columns = chosen::checked_names(options.columns)?;
        let mut columns = options.columns.clone();
        let target = if options.part.is_some() || existing == Existing::Append {
            let addition = Addition::begin(folder, options, layer_of)?;
            columns = addition.columns().to_vec();
            WriteTarget::Addition(addition)
        } else {
            let overwrite = existing == Existing::Replace;
            let mode = WriteMode { overwrite, sync: true, shared: false, finishing: false };
            // What will be written is unknown, so no earlier run's shards can be kept.
            let plan = Digest(loader_base::process::unique_number());
            let destination = Destination::begin_with_advice(folder, plan, mode, overwrite_advice)?;
            let WriterOptions { classes, tokenizer, .. } = options;
            WriteTarget::Whole(
                destination,
                Description { classes, tokenizer, layer_of, ..Description::default() },
            )
        };
        let mut type_examples = vec![Values::default(); columns.len()];
        if let WriteTarget::Addition(addition) = &target {
            for (example, name) in type_examples.iter_mut().zip(&columns) {
                example.widen(addition.old_type(name))?;
            }
        }
        Ok(Self {
            target,
            coverage,
            shard_size,
            type_examples,
            columns,
            shards: Vec::new(),
            open: None,
            block: Block::default(),
            layout: Layout::default(),
            last_key: Vec::new(),
            broken: false,
            _net,
        })
    }

    /// Adds a sample. If it is refused, nothing has changed and writing may go on.
    pub fn write(&mut self, key: &[u8], members: &[(&str, &[u8])]) -> Result<()> {
        self.check_whole()?;
        if let Some((number, key)) = self.coverage.as_ref().map(|it| it.find(key, members)).transpose()? {
            self.write_stored(&key, members)?;
            self.coverage.iter_mut().for_each(|it| _ = it.covered.insert(number));
            return Ok(());
        }
        let (shown, key) = (text::name(key), name::escape(key));
        let inside = key.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b".."));
        ensure!(
            inside,
            Usage,
            "{shown:?} cannot be a key; use a relative path with no `..` and no empty part"
        );
        ensure!(
            key != self.last_key,
            Usage,
            "two samples in a row have the key {shown:?}, so readers would join them"
        );
        self.write_stored(&key, members)
    }

    /// Writes like [`write`](Self::write), given the key as it is to stand in the tar.
    pub(super) fn write_stored(&mut self, key: &[u8], members: &[(&str, &[u8])]) -> Result<()> {
        let shown = text::name(key);
        ensure!(
            !members.is_empty(),
            Usage,
            "sample {shown:?} has no members; add one, such as \"jpg\" or \"txt\""
        );
        let names: Vec<_> =
            members.iter().map(|(extension, _)| [key, b".", extension.as_bytes()].concat()).collect();
        let mut extensions = foldhash::HashSet::default();
        for ((extension, _), name) in members.iter().zip(&names) {
            let readable =
                !extension.is_empty() && !name.contains(&0) && name::split(name) == Some(key.len());
            ensure!(
                readable,
                Usage,
                "readers would not take {:?} as a member of {shown:?}; rename it",
                text::name(name)
            );
            ensure!(
                extensions.insert(extension.to_lowercase()),
                Usage,
                "sample {shown:?} has {extension:?} twice, since readers ignore letter case"
            );
        }

        let lengths = members
            .iter()
            .zip(&names)
            .map(|((_, data), name)| tar::member_length(name.len(), data.len() as u64));
        let length = lengths.sum();
        let mut bytes = loader_base::ring::reserved(length)?;
        for ((_, data), name) in members.iter().zip(&names) {
            tar::write_member(&mut bytes, name, data);
        }
        let sample = describe(&bytes, 0, &self.columns, &mut self.layout)?;
        self.check_types(&sample).map_err(|error| error.at(format_args!("sample {shown:?}")))?;

        self.broken = true;
        let held = self.open.as_ref().map_or(0, ShardFile::size) + self.block.bytes.len() as u64;
        if held > 0 && held + length + tar::END_MARKER.len() as u64 > self.shard_size {
            self.end_shard()?;
        } else if bytes.len() >= BLOCK {
            self.open = Some(self.flushed()?);
        }
        self.block.push(bytes, sample);
        if self.block.bytes.len() >= BLOCK {
            self.open = Some(self.flushed()?);
        }
        self.last_key = key.into();
        self.broken = false;
        Ok(())
    }

    /// Refuses a value that its column cannot hold, while the caller can still do something about it.
    fn check_types(&mut self, sample: &DescribedSample) -> Result<()> {
        let mut changed = Vec::new();
        for (column, value) in sample.chosen.iter().flatten().enumerate() {
            let is_new_type =
                value.value_type().is_some_and(|own| Some(own) != self.type_examples[column].value_type());
            if is_new_type || matches!(value, Value::Int(whole) if exact_float(*whole).is_err()) {
                let mut type_examples = self.type_examples[column].clone();
                type_examples
                    .push(value)
                    .map_err(|error| error.at(format_args!("column {:?}", self.columns[column])))?;
                changed.push((column, type_examples.take([type_examples.len() - 1])?));
            }
        }
        changed.into_iter().for_each(|(column, type_examples)| self.type_examples[column] = type_examples);
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.broken,
            Storage,
            "an earlier write failed, so samples are missing; write the dataset again"
        );
        Ok(())
    }

    fn flushed(&mut self) -> Result<ShardFile> {
        let create = || {
            let location = match &self.target {
                WriteTarget::Whole(destination, _) => destination.location(self.shards.len()),
                WriteTarget::Addition(addition) => addition.location(self.shards.len()),
            };
            ShardFile::create(location, &self.columns, true)
        };
        let mut shard = self.open.take().map_or_else(create, Ok)?;
        shard.append(&std::mem::take(&mut self.block)).map(|()| shard)
    }

    fn end_shard(&mut self) -> Result<()> {
        let shard = self.flushed()?.finish()?;
        self.shards.push(shard);
        Ok(())
    }

    /// Returns what the manifest will say, unless shards are being added to others.
    pub(super) fn description(&mut self) -> Option<&mut Description> {
        match &mut self.target {
            WriteTarget::Whole(_, description) => Some(description),
            WriteTarget::Addition(_) => None,
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let ended = self.check_whole().and_then(|()| match (&self.target, self.last_key.is_empty()) {
            (_, false) => self.end_shard(),
            (WriteTarget::Addition(_), true) => Ok(()),
            (WriteTarget::Whole(..), true) => {
                Err(error!(Usage, "no sample was written, and a dataset cannot be empty"))
            }
        });
        if let Err(error) = ended {
            return self.abandon().and(Err(error));
        }
        let covered = self.coverage.map(|it| it.covered);
        match self.target {
            WriteTarget::Whole(destination, mut description) => {
                if let Some((base, covered)) = description.layer_of.zip(covered) {
                    description.layer_subset = coverage::saved_subset(base, &covered);
                }
                destination.publish(&self.shards, description)
            }
            WriteTarget::Addition(addition) => addition.end(self.shards, &covered.unwrap_or_default()),
        }
    }

    /// Removes what was written.
    pub fn abandon(self) -> Result<()> {
        drop(self.open);
        let begun = self.shards.len() + 1;
        match self.target {
            WriteTarget::Whole(destination, _) => destination.abandon(begun, !self.columns.is_empty()),
            WriteTarget::Addition(addition) => addition.abandon(begun),
        }
    }
}
