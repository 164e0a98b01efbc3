//! How a table was understood, for the user to check before anything is trained on it.

use loader_base::text;
use serde::Serialize;

#[derive(Serialize)]
pub struct ColumnReport {
    pub name: String,
    /// One of `file`, `label`, `text`, `array`, `bytes` and `other`.
    pub role: &'static str,
    /// The member that the column becomes, in addition to its entry in `json`.
    pub member: Option<&'static str>,
}

/// One sample and the rows that were joined to it.
#[derive(Serialize)]
pub struct Example {
    pub file: String,
    /// Where the sample's first row is.
    pub row: String,
    pub rows: usize,
    pub classes: Option<Vec<i64>>,
    pub text: Option<String>,
}

#[derive(Default, Serialize)]
pub struct LabelReport {
    pub source: String,
    pub format: String,
    pub encoding: Option<&'static str>,
    pub columns: Vec<ColumnReport>,
    pub rows: u64,
    /// `None` where the rows are the samples themselves.
    pub matched_rows: Option<u64>,
    pub has_several_rows: bool,
    pub class_names: Option<Vec<String>>,
    pub examples: Vec<Example>,
}

impl LabelReport {
    pub fn lines(&self) -> Vec<String> {
        let encoding = self.encoding.map(|name| format!(" ({name})")).unwrap_or_default();
        let mut lines = vec![format!("Read {} as {}{encoding}", self.source, self.format)];
        lines.extend(self.column_lines());
        lines.push(match self.matched_rows {
            Some(matched) => format!("  rows: {matched} of {} match a file", self.rows),
            None => format!("  rows: {}", self.rows),
        });
        if self.has_several_rows {
            lines.push("  some files have several rows, so each json is a list of rows".into());
        }
        if let Some(names) = &self.class_names {
            let classes = (0..names.len() as i64).map(|number| self.class(number));
            lines.push(format!("  classes: {} ({})", names.len(), text::first_few(classes)));
        }
        lines.extend(self.examples.iter().map(|example| self.example_line(example)));
        lines
    }

    fn column_lines(&self) -> Vec<String> {
        let numbered = || (1..).zip(&self.columns);
        let mut lines = Vec::new();
        for (number, ColumnReport { name, role, member }) in numbered().filter(|(_, it)| it.role != "other") {
            let member = member.map(|member| format!(", stored as {member}")).unwrap_or_default();
            lines.push(format!("  {role}: column {number}, {}{member}", text::excerpt(name)));
        }
        let others =
            || numbered().filter(|(_, it)| it.role == "other").map(|(_, it)| text::excerpt(&it.name));
        if others().next().is_some() {
            lines.push(format!("  only in json: {}", text::first_few(others())));
        }
        if self.columns.iter().all(|column| column.member.is_none()) {
            lines.push(
                "  no column is stored as cls or txt; --label-column and --text-column choose them".into(),
            );
        }
        lines
    }

    /// Formats a class number, followed by its name if it has one.
    fn class(&self, number: i64) -> String {
        let name = self.class_names.as_ref().and_then(|names| names.get(usize::try_from(number).ok()?));
        name.map_or_else(|| number.to_string(), |name| format!("{number} {}", text::excerpt(name)))
    }

    fn example_line(&self, example: &Example) -> String {
        let class = |&number: &i64| self.class(number);
        let mut line = format!("  {} <- {}", example.file, example.row);
        if example.rows > 1 {
            line += &format!(" and {} more", example.rows - 1);
        }
        match example.classes.as_deref() {
            None => {}
            Some([]) => line += ", no class",
            Some([only]) => line += &format!(", class {}", class(only)),
            Some(several) => line += &format!(", classes {}", text::first_few(several.iter().map(class))),
        }
        if let Some(text) = &example.text {
            line += &format!(", text {}", text::excerpt(text));
        }
        line
    }
}
