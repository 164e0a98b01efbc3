//! Tells a manifest what each column of the source has become, so that a field can name the column.

use loader_format::manifest::{ColumnKind, SourceColumn};
use loader_format::measure::{IMAGES, Medium, SOUNDS, VIDEOS};

use super::schema::{Schema, safe};
use super::survey::Column;

impl Column {
    fn medium(&self) -> Option<Medium> {
        self.extensions.iter().filter(|_| self.holds_media()).find_map(|extension| {
            match Medium::of(extension) {
                Some(Medium::Array | Medium::Label) => None,
                other => other,
            }
        })
    }
}

impl Schema {
    pub fn source_columns(&self) -> Vec<SourceColumn> {
        self.survey.order.iter().map(|&number| self.describe(number, &[])).collect()
    }

    /// Describes the columns when only the first rows are known. Later rows may have any format of the same medium.
    pub fn columns_of_a_stream(&self) -> Vec<SourceColumn> {
        let describe = |&number: &usize| {
            let column = &self.survey.columns[number];
            let others: &[&str] = match column.medium() {
                Some(Medium::Image) => &IMAGES,
                Some(Medium::Audio) => &SOUNDS,
                Some(Medium::Video) => &VIDEOS,
                _ => &[],
            };
            self.describe(number, &[others, &["bin"]].concat())
        };
        self.survey.order.iter().map(describe).collect()
    }

    fn describe(&self, number: usize, other_extensions: &[&str]) -> SourceColumn {
        let column = &self.survey.columns[number];
        let (kind, mut members) = if column.blobs > 0 {
            let extensions =
                column.extensions.iter().map(String::as_str).chain(other_extensions.iter().copied());
            let kind = match column.medium() {
                Some(Medium::Image) => ColumnKind::Image,
                Some(Medium::Audio) => ColumnKind::Audio,
                Some(Medium::Video) => ColumnKind::Video,
                _ => ColumnKind::Bytes,
            };
            let member = |extension: &str| self.member_of_bytes(number, &column.name, Some(extension.into()));
            (
                kind,
                extensions.map(member).map(|it| if it == "json" { "json.json".into() } else { it }).collect(),
            )
        } else if self.arrays.contains(&number) {
            (ColumnKind::Array, vec![format!("{}.npy", safe(&column.name))])
        } else if let Some(label) = self.label.as_ref().filter(|label| label.column == number) {
            (if label.is_list { ColumnKind::Json } else { ColumnKind::Label }, vec![label.extension().into()])
        } else {
            (column.kind.unwrap_or(ColumnKind::Json), Vec::new())
        };
        members.iter_mut().for_each(|member: &mut String| *member = member.to_lowercase());
        members = itertools::Itertools::unique(members.into_iter()).collect();
        SourceColumn {
            name: column.name.clone(),
            kind,
            members,
            is_optional: column.values < self.survey.rows,
        }
    }
}
