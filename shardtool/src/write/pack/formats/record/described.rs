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

    /// Describes the columns when only the first rows are known. Later rows may have any format of the same medium, and
    /// anything at all in those `binary` columns that have had no value.
    pub fn columns_of_a_stream(&self, binary: &[String]) -> Vec<SourceColumn> {
        let has_bytes =
            |name: &str| self.survey.number_of(name).is_some_and(|it| self.survey.columns[it].blobs > 0);
        let unseen: Vec<&String> = binary.iter().filter(|name| !has_bytes(name)).collect();
        let of_unseen = |&name: &&String| {
            let extensions = IMAGES.iter().chain(&SOUNDS).chain(&VIDEOS).chain(&["bin"]);
            let members =
                extensions.map(|extension| format!("{}.{extension}", safe(name).to_lowercase())).collect();
            let kind = if name.ends_with("_0") { ColumnKind::Image } else { ColumnKind::Bytes };
            SourceColumn { name: name.clone(), kind, members, is_optional: true }
        };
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
        let seen = self.survey.order.iter().map(describe).filter(|column| !unseen.contains(&&column.name));
        seen.chain(unseen.iter().map(of_unseen)).collect()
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
        } else if let Some(label) =
            self.label.as_ref().filter(|it| it.column == number && self.has_own_numbers(it))
        {
            (if label.is_list { ColumnKind::Json } else { ColumnKind::Label }, vec![label.extension().into()])
        } else {
            let kind = match column.kind {
                Some(ColumnKind::Float) if !column.lists.is_narrow() => ColumnKind::Double,
                other => other.unwrap_or(ColumnKind::Json),
            };
            (kind, Vec::from_iter((self.text == Some(number)).then(|| "txt".into())))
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
