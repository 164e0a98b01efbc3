//! Turns the values of Parquet into JSON, going by the types in the file's schema.
//!
//! Dates, times and timestamps become ISO 8601 text, with the digits of their unit after the second. A timestamp in UTC
//! ends with `Z`, and one with no zone does not. A UUID becomes its usual text.

use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use loader_format::json;
use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as PhysicalType};
use parquet::errors::Result as ParquetResult;
use parquet::record::Field;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

const DAY_SECONDS: i128 = 86_400;
/// The calendar repeats after 400 years, which have this many days.
const CYCLE_DAYS: i128 = 146_097;
const JULIAN_DAY_OF_1970: i128 = 2_440_588;
const INT96_BYTES: usize = 12;
/// The field id that marks a column of INT96 timestamps once it has been declared as bytes.
const INT96_MARK: i32 = -96;

/// A value, and its type in the schema.
#[derive(Clone, Copy)]
pub struct Typed<'a> {
    pub field: &'a Field,
    pub declared: &'a Type,
}

/// Returns the schema with its INT96 timestamps declared as bytes, or `None` if it has none.
///
/// Spark writes such timestamps, and the library would round them to milliseconds.
pub(crate) fn with_int96_as_bytes(declared: &TypePtr) -> ParquetResult<Option<TypePtr>> {
    let Type::GroupType { basic_info, fields } = &**declared else {
        let is_int96 = declared.get_physical_type() == PhysicalType::INT96;
        let as_bytes = Type::primitive_type_builder(declared.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
            .with_repetition(declared.get_basic_info().repetition())
            .with_length(INT96_BYTES as i32)
            .with_id(Some(INT96_MARK));
        return is_int96.then(|| as_bytes.build().map(Arc::new)).transpose();
    };
    let changed: Vec<_> = fields.iter().map(with_int96_as_bytes).collect::<ParquetResult<_>>()?;
    if changed.iter().all(Option::is_none) {
        return Ok(None);
    }
    let fields = changed.into_iter().zip(fields).map(|(new, old)| new.unwrap_or(old.clone())).collect();
    Ok(Some(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields })))
}

fn children(declared: &Type) -> &[TypePtr] {
    if declared.is_group() { declared.get_fields() } else { &[] }
}

/// Pairs the columns of a row, or the members of a group, with their types.
pub fn columns<'a>(
    row: &'a parquet::record::Row,
    declared: &'a Type,
) -> impl Iterator<Item = (&'a String, Typed<'a>)> {
    let types = children(declared).iter().map(|child| &**child).chain(std::iter::repeat(declared));
    row.get_column_iter().zip(types).map(|((name, field), declared)| (name, Typed { field, declared }))
}

fn date(days_since_1970: i128) -> String {
    let (cycles, day) = (days_since_1970.div_euclid(CYCLE_DAYS), days_since_1970.rem_euclid(CYCLE_DAYS));
    let date = NaiveDate::from_epoch_days(day as i32).expect("it is within 400 years of 1970");
    match i128::from(date.year()) + 400 * cycles {
        year @ 0..=9999 => format!("{year:04}-{:02}-{:02}", date.month(), date.day()),
        year => format!("{year:+07}-{:02}-{:02}", date.month(), date.day()),
    }
}

/// Formats a time of day. `digits` says which fraction of a second the ticks count.
fn time(ticks: i128, digits: usize) -> String {
    let unit = 10i128.pow(digits as u32);
    let (seconds, fraction) = (ticks.div_euclid(unit), ticks.rem_euclid(unit));
    format!("{:02}:{:02}:{:02}.{fraction:0digits$}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn timestamp(ticks: i128, digits: usize, is_utc: bool) -> String {
    let day = DAY_SECONDS * 10i128.pow(digits as u32);
    let zone = if is_utc { "Z" } else { "" };
    format!("{}T{}{zone}", date(ticks.div_euclid(day)), time(ticks.rem_euclid(day), digits))
}

impl<'a> Typed<'a> {
    /// Returns the elements of a list, or nothing for any other value.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        let is_annotated = self.declared.get_basic_info().converted_type() == ConvertedType::LIST;
        // A list wraps its element in a repeated group. Old writers leave that group out.
        let declared = match children(self.declared) {
            [repeated] if is_annotated => {
                let is_element = repeated.name() == "array" || repeated.name().ends_with("_tuple");
                match children(repeated) {
                    [only] if !is_element && only.get_basic_info().repetition() != Repetition::REPEATED => {
                        only
                    }
                    _ => repeated,
                }
            }
            _ => self.declared,
        };
        let fields = if let Field::ListInternal(list) = self.field { list.elements() } else { &[] };
        fields.iter().map(move |field| Self { field, declared })
    }

    /// Returns the text of a date, a time, a timestamp or a UUID.
    pub fn as_text(self) -> Option<String> {
        let info = self.declared.get_basic_info();
        let logical = info.logical_type_ref();
        // Timestamps from before there were logical types are in UTC.
        let is_utc = !matches!(logical, Some(LogicalType::Timestamp(it)) if !it.is_adjusted_to_u_t_c);
        let digits = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 3,
            TimeUnit::MICROS => 6,
            TimeUnit::NANOS => 9,
        };
        Some(match (self.field, logical) {
            (&Field::Date(days), _) => date(days.into()),
            (&Field::TimeMillis(ticks), _) => time(ticks.into(), 3),
            (&Field::TimeMicros(ticks), _) => time(ticks.into(), 6),
            (&Field::Long(ticks), Some(LogicalType::Time(it))) => time(ticks.into(), digits(&it.unit)),
            (&Field::TimestampMillis(ticks), _) => timestamp(ticks.into(), 3, is_utc),
            (&Field::TimestampMicros(ticks), _) => timestamp(ticks.into(), 6, is_utc),
            (&Field::Long(ticks), Some(LogicalType::Timestamp(it))) => {
                timestamp(ticks.into(), digits(&it.unit), is_utc)
            }
            (Field::Bytes(bytes), Some(LogicalType::Uuid)) => {
                let mut text = format!("{:032x}", u128::from_be_bytes(bytes.data().try_into().ok()?));
                [20, 16, 12, 8].into_iter().for_each(|at| text.insert(at, '-'));
                text
            }
            (Field::Bytes(bytes), None) if info.has_id() && info.id() == INT96_MARK => {
                let (nanoseconds, day) = bytes.data().split_first_chunk()?;
                let days = i128::from(i32::from_le_bytes(day.try_into().ok()?)) - JULIAN_DAY_OF_1970;
                let nanoseconds = i128::from(i64::from_le_bytes(*nanoseconds));
                timestamp(days * DAY_SECONDS * 1_000_000_000 + nanoseconds, 9, false)
            }
            _ => return None,
        })
    }

    /// Converts the value to JSON. The library's own conversion turns NaN into null, and writes the decimal 12 as `"12."`.
    pub fn to_json(self) -> Value {
        if let Some(text) = self.as_text() {
            return text.into();
        }
        match self.field {
            Field::Float16(value) => json::real((*value).into()),
            Field::Float(value) => json::real((*value).into()),
            Field::Double(value) => json::real(*value),
            Field::Decimal(_) => json::verbatim(self.field.to_string().trim_end_matches('.')),
            Field::ListInternal(_) => self.elements().map(Self::to_json).collect(),
            Field::Group(group) => Value::Object(
                columns(group, self.declared).map(|(name, it)| (name.clone(), it.to_json())).collect(),
            ),
            Field::MapInternal(map) => {
                let pair = children(self.declared).first().map_or(&[][..], |pair| children(pair));
                let convert = |field, place: usize| {
                    Self { field, declared: pair.get(place).map_or(self.declared, |it| it) }.to_json()
                };
                let entries = map.entries().iter();
                Value::Object(
                    entries
                        .map(|(key, value)| (json::as_text(&convert(key, 0)).into_owned(), convert(value, 1)))
                        .collect(),
                )
            }
            other => other.to_json_value(),
        }
    }
}
