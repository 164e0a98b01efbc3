//! The work on one pile, in this process or in another.

use foldhash::HashMap;
use loader_base::progress::Progress;
use loader_base::{Result, error};
use loader_store::Locator;
use serde::{Deserialize, Serialize};

use super::read::{Pile, bad_record};
use super::rows::RowBuffer;
use super::store::{Receipt, Target};
use super::{Recipe, Settings};
use crate::write::pack::Written;
use crate::write::pack::filter::Filter;
use crate::write::pack::formats::pieces::{Content, Piece, SourceFile};
use crate::write::pack::formats::record::Cell;
use crate::write::pack::formats::record::survey::PassingSurvey;
use crate::write::pack::formats::spool::Spool;
use crate::write::pack::labels::classes::ClassOptions;
use crate::write::pack::tokens::{DocumentBuffer, Encoder};

fn cells_of(content: Content, file: &SourceFile) -> Result<Vec<(String, Cell)>> {
    content.cells(file).map_err(bad_record)
}

pub(super) struct Worker<'a> {
    pub settings: &'a Settings,
    /// Where the shards go, or `None` in a dry run.
    pub target: Option<&'a Target>,
    pub scratch: Spool,
    pub threads: usize,
    pub progress: &'a dyn Progress,
}

impl Worker<'_> {
    /// Returns a pile's saved survey, or makes and saves one.
    pub(crate) fn survey(
        &self,
        pile: &Pile<'_>,
        label_column: Option<&str>,
        classes: &ClassOptions,
    ) -> Result<PassingSurvey> {
        if let Some(saved) = self.target.map(|target| target.survey(pile.number)).transpose()?.flatten() {
            return Ok(saved);
        }
        let mut survey = PassingSurvey::default();
        self.read(pile, &[], 0, &cells_of, |rows| {
            for (origin, cells) in rows {
                match cells {
                    Ok(cells) => survey.note(&cells, label_column, classes),
                    // The fault is listed later, when the pile is written.
                    Err(error) => drop(origin.skip_or_fail(error, self.settings.skip_bad)?),
                }
            }
            Ok(())
        })?;
        self.target
            .iter()
            .try_for_each(|target| target.save_survey(pile.number, &survey, self.settings.sync))?;
        Ok(survey)
    }

    pub fn write(&self, piles: &[Pile<'_>], recipe: &Recipe, locator: &mut Locator) -> Result<Vec<Receipt>> {
        match recipe {
            Recipe::Tokens(recipe) => {
                let encoder = Encoder::new(recipe, locator)?;
                let convert = |content, file: &SourceFile| encoder.convert(content, file);
                let buffer = |spool| DocumentBuffer::new(recipe, spool);
                piles
                    .iter()
                    .map(|pile| self.write_pile(pile, &encoder.columns(), &convert, &buffer))
                    .collect()
            }
            Recipe::Rows(recipe) => {
                let filter = &Filter::new(&recipe.include, &recipe.exclude)?;
                let buffer = |spool| RowBuffer { recipe, filter, spool, files: Vec::new() };
                piles.iter().map(|pile| self.write_pile(pile, &[], &cells_of, &buffer)).collect()
            }
            Recipe::Survey { .. } => Err(error!(Internal, "rows cannot be written before they are surveyed")),
        }
    }
}

/// Everything that another process needs to survey or write one pile.
#[derive(Serialize, Deserialize)]
pub struct PileTask {
    number: usize,
    files: Vec<SourceFile<String>>,
    pieces: Vec<Piece>,
    settings: Settings,
    recipe: Recipe,
    target: Target<String>,
}

impl PileTask {
    pub(super) fn new(pile: &Pile<'_>, settings: &Settings, recipe: &Recipe, target: &Target) -> Self {
        let mut files = Vec::new();
        let mut numbers = HashMap::default();
        let mut pieces = pile.pieces.to_vec();
        for piece in &mut pieces {
            let file = &pile.files[piece.file];
            piece.file = *numbers.entry(piece.file).or_insert_with(|| {
                files.push(file.with_location(file.location.private_name()));
                files.len() - 1
            });
        }
        let target = target.with_folder(target.folder.private_name());
        Self {
            number: pile.number,
            files,
            pieces,
            settings: settings.clone(),
            recipe: recipe.clone(),
            target,
        }
    }

    pub fn run(self, locator: &mut Locator, threads: usize) -> Result<Written> {
        let locate = |file: &SourceFile<String>| Ok(file.with_location(locator.parse(&file.location)?));
        let files: Vec<SourceFile> = self.files.iter().map(locate).collect::<Result<_>>()?;
        let target = self.target.with_folder(locator.parse(&self.target.folder)?);
        let scratch = Spool::beside(&target.folder);
        let worker =
            Worker { settings: &self.settings, target: Some(&target), scratch, threads, progress: &() };
        let pile = Pile { number: self.number, files: &files, pieces: &self.pieces };
        if let Recipe::Survey { label_column, classes } = &self.recipe {
            return worker.survey(&pile, label_column.as_deref(), classes).map(|_| Written::Survey);
        }
        Ok(Written::Pile(self.number, worker.write(&[pile], &self.recipe, locator)?.remove(0)))
    }
}
