//! Makes samples of Parquet that a loader streams.
//!
//! No rank sees all rows, so the members are named by the first rows of the first file. Every rank reads those, and so
//! all ranks agree.

use std::sync::Arc;

use loader_base::stats::Meter;
use loader_base::{Result, ensure};
use loader_core::dataset::conversion::{SampleReader, TakeSample};
use loader_format::manifest::{ColumnKind, SourceColumn};
use loader_store::Location;

use super::parquet::{ListedClasses, Rows};
use super::parquet_file::ParquetFile;
use super::pieces::{FileKind, Piece, PieceReader, SourceFile};
use super::record::Schema;
use super::record::survey::{LabelValues, PassingSurvey};
use super::spool::Spool;
use super::{Format, reading, stem};
use crate::write::pack::Options;
const FIRST_ROWS: usize = 32;

pub struct ParquetStream {
    root: Location,
    schema: Schema,
    listed_classes: ListedClasses,
    columns: Vec<SourceColumn>,
}

fn file_under(root: &Location, location: &Location) -> Result<SourceFile> {
    let (whole, root) = (location.to_string(), root.to_string());
    let name = whole.strip_prefix(&root).unwrap_or(&whole).trim_start_matches('/');
    SourceFile::new(location, stem(name, Format::Parquet), FileKind::Parquet)
}

fn open_rows(file: &SourceFile, ahead: u64, meter: &Arc<Meter>) -> Result<Rows> {
    let scratch = Spool::beside(&Location::Local(std::env::temp_dir()));
    reading(&file.location, || {
        Rows::of_file(ParquetFile::with(file, &scratch, ahead, meter)?, 0..u64::MAX, &[])
    })
}

impl ParquetStream {
    /// Prepares to stream files under `root`, of which `first` is the first.
    pub fn new(root: Location, first: &Location) -> Result<Self> {
        let (file, options) = (file_under(&root, first)?, Options::default());
        let rows = open_rows(&file, 0, &Arc::default())?;
        let (listed_classes, binary) = (rows.classes(), rows.binary_columns());
        let (mut rows, mut survey) = (PieceReader::new(&file, rows), PassingSurvey::default());
        for _ in 0..FIRST_ROWS {
            let Some(row) = rows.next_row()? else { break };
            survey.note(&row.content.cells(&file).map_err(|it| it.at(first))?, None, &options.classes);
        }
        ensure!(survey.survey.rows > 0, Data, "{first} has no rows; leave it out with a pattern");
        survey.survey.classes = Some(listed_classes.clone());
        // Only one who has seen all labels can number names, or tell that real numbers are all whole. So those are no
        // classes unless the file lists them.
        let labels_of = |number: usize, _| {
            let column = &survey.survey.columns[number];
            let is_listed = listed_classes.iter().any(|(name, _)| *name == column.name);
            let is_sure = is_listed || column.kind == Some(ColumnKind::Int);
            if is_sure { survey.labels_of(number) } else { Ok(LabelValues::default()) }
        };
        let schema = Schema::settle(survey.survey.clone(), &options, labels_of)?;
        Ok(Self { columns: schema.columns_of_a_stream(&binary), root, schema, listed_classes })
    }

    pub fn classes(&self) -> Option<Vec<String>> {
        self.schema.report(&self.root).class_names
    }
}

impl SampleReader for ParquetStream {
    fn columns(&self) -> &[SourceColumn] {
        &self.columns
    }

    fn read(&self, location: &Location, ahead: u64, meter: &Arc<Meter>, take: TakeSample<'_>) -> Result<()> {
        let file = file_under(&self.root, location)?;
        let (rows, piece) = (open_rows(&file, ahead, meter)?, Piece::whole(file.size));
        ensure!(
            rows.classes() == self.listed_classes,
            Data,
            "{location} names its classes differently from the first file; open them apart"
        );
        let mut rows = PieceReader::new(&file, rows);
        while let Some(row) = rows.next_row()? {
            let members =
                row.content.cells(&file).and_then(|cells| self.schema.extended_for(&cells).members(cells));
            let members = members.map_err(|error| error.at(file.place(&piece, row.number, None, false)))?;
            take(&piece.key(&file.stem, row.number), &members)?;
        }
        Ok(())
    }
}
