//! The flags of `pack` about labels and columns.

use loader_base::Result;
use loader_format::encoding::{self, Encoding};
use loader_store::Locator;

use crate::write::pack::{ClassOptions, Labels, TableOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Labels and columns")]
pub struct Labelling {
    /// `folder` takes the top folders as classes; a table (CSV, TSV, JSON Lines, COCO or Parquet), or a quoted
    /// pattern of tables, is joined by file name
    #[arg(long, value_name = "folder|TABLE")]
    labels: Option<String>,
    /// The segments of the recordings, for Clips: a manifest of NeMo or Lhotse, a data folder of Kaldi, or a table
    /// with a start and an end in each row
    #[arg(long, value_name = "MANIFEST", conflicts_with_all = ["labels", "label_column", "label_separator"])]
    segments: Option<String>,
    /// The column that names the files, by name or by number from 1
    #[arg(long, value_name = "COLUMN")]
    file_column: Option<String>,
    /// The column that becomes cls
    #[arg(long, value_name = "COLUMN")]
    label_column: Option<String>,
    /// The column that becomes txt, or that --tokenizer reads, which is otherwise `text`
    #[arg(long, value_name = "COLUMN")]
    text_column: Option<String>,
    /// What stands between the labels of one cell, such as , or space; they are stored in cls.npy
    #[arg(long, value_name = "TEXT", value_parser = TableOptions::parse_separator)]
    label_separator: Option<String>,
    /// What stands between the table's columns: one character, tab or space
    #[arg(long, value_name = "CHAR", value_parser = TableOptions::parse_delimiter)]
    delimiter: Option<u8>,
    /// The table's first row is data
    #[arg(long)]
    no_header: bool,
    /// The encoding of the table, of JSON Lines, and of the names in a zip, such as utf-8, gbk or windows-1251
    #[arg(long, value_name = "NAME", value_parser = encoding::by_name)]
    encoding: Option<&'static Encoding>,
    /// Number the classes as this folder of shards does, such as the training split
    #[arg(long, value_name = "SHARDS")]
    classes_from: Option<String>,
    /// Classes that are called by numbers keep them, so that folder 10 is class 10
    #[arg(long, conflicts_with = "classes_from")]
    numbered_classes: bool,
    /// Take each label as the name of a class, even if it looks like a typo, a list or a sentence
    #[arg(long)]
    literal_labels: bool,
    /// Store this column of Parquet, JSON Lines, TFRecord or MDS as COLUMN.npy, and not in json; may be repeated
    #[arg(long, value_name = "COLUMN")]
    pub array: Vec<String>,
}

impl Labelling {
    pub(crate) fn labels(&self, source: &str, locator: &mut Locator) -> Result<Labels> {
        match &self.segments {
            Some(manifest) => Labels::segments(manifest, source, locator),
            None => Labels::named(self.labels.as_deref(), source, locator),
        }
    }

    pub(crate) fn table_options(&self) -> TableOptions {
        TableOptions {
            file_column: self.file_column.clone(),
            label_column: self.label_column.clone(),
            text_column: self.text_column.clone(),
            delimiter: self.delimiter,
            no_header: self.no_header,
            encoding: self.encoding,
        }
    }

    pub(crate) fn class_options(&self, locator: &mut Locator) -> Result<ClassOptions> {
        let known =
            self.classes_from.as_ref().map(|shards| ClassOptions::classes_in(shards, locator)).transpose()?;
        Ok(ClassOptions {
            known,
            numbered: self.numbered_classes,
            separator: self.label_separator.clone(),
            literal: self.literal_labels,
        })
    }
}
