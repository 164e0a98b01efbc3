//! What the caller asks of each sample.

use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use super::array::Array;
use super::cells::Cell;
use super::dtype::{Dtype, Scalar};
use super::image::{self, Image};
use crate::format::name::has_extension;
use crate::format::sample::Sample;
use crate::{Result, ensure, error};

#[derive(Clone, Deserialize)]
pub struct Field {
    pub(super) name: String,
    /// In lower case, by priority. An image with none takes any image extension.
    extensions: Vec<String>,
    /// The place of the value inside a JSON member.
    pub(super) path: Option<String>,
    pub(super) missing: Missing,
    pub(super) form: Form,
    /// Keeps this field's random draws apart from those of the others.
    #[serde(skip)]
    pub(super) salt: u64,
}

/// What stands in for a member that is not there.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Missing {
    Error,
    /// Nothing: the row is marked, and the caller fills it.
    Mark,
    /// This number, as text so that it may be NaN, in every element.
    Fill(String),
    /// These bytes, decoded as the member would be.
    Member(Vec<u8>),
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Bytes,
    Number(Dtype),
    Text,
    Json,
    Array(Array),
    Image(Image),
}

impl Form {
    /// Whether rows of unknown size become one array.
    pub(super) fn stacks(&self, wanted: bool) -> bool {
        match self {
            Self::Array(array) => wanted || array.pad.is_some(),
            Self::Image(image) => wanted && image.is_mask() && image.like.is_none(),
            _ => false,
        }
    }
}

/// Checks the fields, and gives each that is `like` another the same geometry and draws.
pub fn resolve(fields: &mut [Field]) -> Result<()> {
    for at in 0..fields.len() {
        let (name, mut lead) = (fields[at].name.clone(), at);
        for hops in 0.. {
            let Form::Image(Image { like: Some(like), .. }) = &fields[lead].form else { break };
            let found =
                fields.iter().position(|field| field.name == *like && matches!(field.form, Form::Image(_)));
            lead = found.ok_or_else(|| {
                error!(Usage, "field {name:?} is like={like:?}, but no Image field has that name")
            })?;
            ensure!(
                hops < fields.len(),
                Usage,
                "field {name:?} is like itself; one of the fields must choose the crop"
            );
        }
        fields[at].salt = xxh3_64(fields[lead].name.as_bytes());
        if let (Form::Image(lead), Form::Image(image)) = (fields[lead].form.clone(), &mut fields[at].form) {
            image.geometry = lead.geometry;
        }
        fields[at].check().map_err(|error| error.at(format_args!("field {name:?}")))?;
        let lengths = format!("{name}_length");
        let is_padded = matches!(&fields[at].form, Form::Array(array) if array.pad.is_some());
        ensure!(
            !is_padded || fields.iter().all(|field| field.name != lengths),
            Usage,
            "{lengths:?} holds the lengths of {name:?}; rename that field"
        );
    }
    Ok(())
}

impl Field {
    /// The first image of a sample, randomly cropped to a square and flipped, as a trainer would ask.
    pub fn training_image(side: u32) -> Self {
        let form = Form::Image(Image::for_training(side));
        Self {
            name: "image".into(),
            extensions: Vec::new(),
            path: None,
            missing: Missing::Error,
            form,
            salt: 0,
        }
    }

    fn check(&self) -> Result<()> {
        match &self.form {
            Form::Image(image) => image.check()?,
            Form::Array(array) => array.check()?,
            _ => {}
        }
        match (&self.missing, &self.form) {
            (Missing::Mark, _) => ensure!(
                self.stride().is_none() && !self.form.stacks(true),
                Usage,
                "its rows form one array, so its default cannot be None"
            ),
            (Missing::Fill(text), Form::Number(dtype)) => {
                dtype.check(text).map_err(|error| error.at("default"))?
            }
            (Missing::Fill(text), Form::Image(image)) => {
                image.fill_dtype().check(text).map_err(|error| error.at("default"))?
            }
            (Missing::Fill(_), _) => return Err(error!(Usage, "its default cannot be a number")),
            _ => {}
        }
        Ok(())
    }

    /// The type and shape of a row, if they are known before it is read.
    pub(super) fn row_shape(&self) -> Option<(Dtype, Vec<usize>)> {
        match &self.form {
            Form::Number(dtype) => Some((*dtype, Vec::new())),
            Form::Image(image) => {
                image.geometry.size.map(|[height, width]| (image.dtype(), image.shape(width, height)))
            }
            _ => None,
        }
    }

    pub(super) fn stride(&self) -> Option<usize> {
        self.row_shape().map(|(dtype, shape)| dtype.size() * shape.iter().product::<usize>())
    }

    pub(super) fn wanted(&self) -> String {
        if self.extensions.is_empty() { "image".into() } else { self.extensions.join(" or ") }
    }

    /// The member's bytes, and whether they must be gunzipped. `Bytes` gives them as they are stored.
    pub(super) fn member<'a>(&self, sample: Sample<'a>) -> Option<(&'a [u8], bool)> {
        let decodes = !matches!(self.form, Form::Bytes);
        let find = |wanted: &str| {
            let plain = sample
                .member(wanted)
                .map(|member| (member.data, decodes && (wanted == "gz" || wanted.ends_with(".gz"))));
            let is_zipped = |extension: &[u8]| {
                extension.split_last_chunk::<3>().is_some_and(|(start, end)| {
                    end.eq_ignore_ascii_case(b".gz") && has_extension(start, wanted)
                })
            };
            plain.or_else(|| {
                sample
                    .members()
                    .find(|member| decodes && is_zipped(member.extension))
                    .map(|member| (member.data, true))
            })
        };
        match self.extensions.is_empty() {
            true => image::EXTENSIONS.iter().find_map(|wanted| find(wanted)),
            false => self.extensions.iter().find_map(|wanted| find(wanted)),
        }
    }

    pub(super) fn write_default(&self, cell: &mut Cell<'_>) -> Result<()> {
        let fill = if let Missing::Fill(text) = &self.missing { Scalar::parse(text) } else { None };
        match (fill, &self.form) {
            (Some(value), Form::Number(dtype)) => dtype.write(value, cell.reserve(dtype.size())?),
            (Some(value), Form::Image(image)) => image.fill(value, cell),
            _ => {
                cell.mark_missing();
                Ok(())
            }
        }
    }
}
