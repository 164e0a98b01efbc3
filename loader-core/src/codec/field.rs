//! What the caller asks of each sample: a member, a codec for it, and what to do where it is missing.

use std::collections::BTreeSet;
use std::sync::Arc;

use loader_base::{Error, Result, ensure, error, text};
use loader_format::Scalar;
use loader_format::measure::Medium;
use serde::Deserialize;

use super::{Cell, Codec, Needs, Output, Takes};

#[derive(Clone, Deserialize)]
pub struct Field<C = Arc<dyn Codec>> {
    pub name: String,
    /// The extensions to look for, in lower case and in order of priority. If there are none, the codec's usual members are
    /// taken.
    pub extensions: Vec<String>,
    /// The place of the value inside a JSON member.
    pub path: Option<String>,
    pub missing: Missing,
    /// The field whose random draws this one shares, if it has none of its own.
    pub draws_like: Option<String>,
    pub codec: C,
}

impl<C> Field<C> {
    /// Makes the codec from its description.
    pub fn resolve(self, make: impl FnOnce(C) -> Arc<dyn Codec>) -> Field {
        let Self { name, extensions, path, missing, draws_like, codec } = self;
        Field { name, extensions, path, missing, draws_like, codec: make(codec) }
    }
}

/// What stands in for a member that is not there.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    Error,
    /// The row is only marked as missing, and the caller fills it.
    Mark,
    /// Every element gets this number. It is text so that it may be NaN.
    Fill(String),
    /// These bytes are decoded in place of the member.
    Member(Vec<u8>),
}

impl Field {
    /// Creates a field that every sample must have.
    pub fn new(name: &str, extensions: &[&str], codec: impl Codec + 'static) -> Self {
        Self {
            name: name.into(),
            extensions: extensions.iter().map(|&extension| extension.into()).collect(),
            path: None,
            missing: Missing::Error,
            draws_like: None,
            codec: Arc::new(codec),
        }
    }

    pub(super) fn check(&self, needs: &Needs) -> Result<()> {
        self.codec.check()?;
        match &self.missing {
            Missing::Mark => {
                let is_list = matches!(self.codec.output(), Output::Bytes | Output::Arrays | Output::Nothing);
                ensure!(is_list, Usage, "its rows form one array, so its default cannot be None");
            }
            Missing::Fill(number) => {
                let dtype =
                    needs.fill_dtype.ok_or_else(|| error!(Usage, "its default cannot be a number"))?;
                dtype.check(number).map_err(|error| error.at("default"))?;
            }
            Missing::Error | Missing::Member(_) => {}
        }
        Ok(())
    }

    /// Refuses a field that looks for its members by kind and would be empty, or its default, in every sample.
    ///
    /// With `skips_bad_samples`, it also refuses one that every sample would be skipped for.
    pub(super) fn check_member_exists(
        &self,
        needs: &Needs,
        present: &BTreeSet<&str>,
        skips_bad_samples: bool,
    ) -> Result<()> {
        let has_default = !matches!(self.missing, Missing::Error);
        let is_found = match (&needs.takes, needs.usual_members) {
            (Takes::Arrays(_) | Takes::Nothing, _) => true,
            (Takes::Several(matches), _) => present.iter().any(|extension| matches(extension)),
            (Takes::Member, Some(usual))
                if self.extensions.is_empty() && (has_default || skips_bad_samples) =>
            {
                present.iter().any(|extension| usual.extensions.contains(&extension.trim_end_matches(".gz")))
            }
            _ if skips_bad_samples && !has_default => self
                .extensions
                .iter()
                .any(|it| present.contains(&**it) || present.contains(&*format!("{it}.gz"))),
            _ => true,
        };
        ensure!(
            is_found,
            Usage,
            "no sample has a member for the field {:?}, only {}; name its member",
            self.name,
            text::first_so_many(present, 20)
        );
        Ok(())
    }

    /// Returns the extensions that its member may have, by priority.
    pub(super) fn all_extensions(&self, needs: &Needs) -> Vec<String> {
        let usual = needs.usual_members.filter(|_| self.extensions.is_empty());
        let usual = usual.into_iter().flat_map(|usual| usual.extensions).copied();
        let mut extensions = Vec::new();
        for extension in usual.chain(self.extensions.iter().map(String::as_str)) {
            extensions.push(extension.to_owned());
            if !needs.takes_stored_bytes {
                extensions.push(format!("{extension}.gz"));
            }
        }
        extensions
    }

    /// Returns the error for a sample that has only members with these other extensions.
    pub(super) fn no_member_error(&self, needs: &Needs, present: &[String]) -> Error {
        let usual = needs.usual_members;
        let wanted = match usual {
            Some(usual) if self.extensions.is_empty() => usual.noun.into(),
            _ => self.extensions.join(" or "),
        };
        let is_usual = |extension: &String| {
            let last = extension.rsplit('.').next().unwrap_or(extension);
            usual.is_some_and(|usual| usual.extensions.contains(&last))
        };
        let is_video = |extension: &String| Medium::of(extension) == Some(Medium::Video);
        let has_video = usual.is_some_and(|usual| usual.noun == "audio") && present.iter().any(is_video);
        let advice = match present.iter().any(is_usual) {
            true if usual.is_some_and(|usual| usual.noun == "image") => {
                "list every extension, as in \"jpg;png\""
            }
            true => "list every extension, with ; between them",
            false if self.extensions.is_empty() && has_video => "for a video's sound, name that member",
            false if present.iter().any(|it| it == loader_format::seek::segments::EXTENSION) => {
                "in the rows of sl.Clips(data), a segment has Text(\"txt\") and Text(\"json\", path=NAME)"
            }
            false => "name one of those, or give the field a default",
        };
        error!(Sample, "there is no {wanted} member, only {}; {advice}", present.join(", "))
    }

    /// Writes the default for a member that is not there, or for a value that its JSON lacks.
    pub(super) fn write_default(&self, cell: &mut Cell<'_>) -> Result<()> {
        match &self.missing {
            Missing::Error => Err(error!(
                Sample,
                "the JSON has no value at {:?}; correct the path, or give the field a default",
                self.path.as_deref().unwrap_or_default()
            )),
            Missing::Fill(number) => self.codec.fill(Scalar::parse(number).expect("it was checked"), cell),
            Missing::Mark | Missing::Member(_) => {
                cell.mark_missing();
                Ok(())
            }
        }
    }
}
