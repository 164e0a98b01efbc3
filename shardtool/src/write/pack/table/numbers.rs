//! Converts the columns of delimited text that hold only numbers.

use foldhash::HashMap;
use serde_json::{Number, Value};

use super::{Syntax, Table};

/// A whole number of more digits is an identifier, which a float would round.
const MAX_DIGITS: usize = 15;
/// What numpy, pandas, R, databases and spreadsheets write where a number is missing.
const NO_NUMBER: [&str; 6] = ["nan", "na", "n/a", "#n/a", "null", "none"];

/// How freely a column's cells are read as numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// Measurements, for which any spelling of a number is accepted.
    Measurement,
    /// Labels, which may be measurements: no spelling may be lost.
    LabelOrMeasurement,
    /// Labels, in which a comma is no decimal mark.
    Label,
}

/// Parses a number as JSON does, so a code with a leading zero stays text.
fn parse(text: &str, reading: Reading, allows_comma: bool) -> Option<Number> {
    if let Some((_, decimals)) = text.split_once(',') {
        // A comma before three digits may mark thousands, and `3,10` may be two labels.
        let is_lossy = reading != Reading::Measurement && decimals.ends_with('0');
        if !allows_comma || decimals.len() == 3 || is_lossy {
            return None;
        }
    }
    let is_identifier = text.len() > MAX_DIGITS && !text.contains(['.', ',']);
    // Programs write an exponent with a sign, so a label `1e5` was typed.
    let is_code = reading != Reading::Measurement && text.contains(['e', 'E']) && !text.contains(['+', '-']);
    if is_identifier || is_code {
        return None;
    }
    serde_json::from_str(&text.replacen(',', ".", 1)).ok()
}

/// Returns whether cells that differ, such as `3.1` and `3.10`, would become one fraction.
fn merges_cells(cells: &[&str], numbers: &[Number]) -> bool {
    let mut spellings = HashMap::default();
    let is_fraction = |number: &Number| number.as_f64().is_some_and(|real| real.fract() != 0.0);
    let mut fractions = numbers.iter().zip(cells).filter(|(number, _)| is_fraction(number));
    fractions.any(|(number, cell)| *spellings.entry(number).or_insert(cell) != cell)
}

/// Converts a column to numbers, but only if all its cells are numbers.
pub fn convert(table: &mut Table, column: usize, reading: Reading) {
    let Syntax::Delimited { delimiter, .. } = table.syntax else { return };
    // Spreadsheets in much of the world write a decimal comma, and then split their cells by something else.
    let allows_comma = delimiter != b',' && reading != Reading::Label;
    let cells: Vec<&str> = table.values(column).filter_map(Value::as_str).collect();
    let numbers: Option<Vec<Number>> = cells.iter().map(|cell| parse(cell, reading, allows_comma)).collect();
    let Some(numbers) = numbers else { return };

    let with_comma = cells.iter().find(|cell| cell.contains(','));
    let is_label = reading != Reading::Measurement;
    if (is_label || with_comma.is_some()) && merges_cells(&cells, &numbers) {
        return;
    }
    if let Some(cell) = with_comma.filter(|_| is_label) {
        log::warn!(
            "{cell} in column {} is taken as a decimal number; if it is two labels, give --label-separator ,",
            table.columns[column]
        );
    }
    let filled =
        table.rows.iter_mut().filter_map(|row| row.cells.get_mut(column)).filter(|cell| cell.is_string());
    for (cell, number) in filled.zip(numbers) {
        *cell = number.into();
    }
}

fn stands_for_no_number(cell: &str) -> bool {
    NO_NUMBER.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn looks_like_a_number(cell: &str) -> bool {
    cell.replace(',', ".").parse::<f64>().is_ok()
}

/// Returns whether a cell is neither a number in any spelling, nor a marker for a missing number such as `NA`.
pub(crate) fn is_words(cell: &str) -> bool {
    !looks_like_a_number(cell) && !stands_for_no_number(cell)
}

/// Works like [`convert`], but treats a cell such as `NA` among numbers as empty. If most cells look like numbers and
/// the column stays text, returns the index of a row that prevents the conversion.
pub(crate) fn convert_measurements(table: &mut Table, column: usize) -> Option<usize> {
    let Syntax::Delimited { delimiter, .. } = table.syntax else { return None };
    let cells = || table.values(column).filter_map(Value::as_str);
    let words = cells().filter(|cell| is_words(cell)).count();
    if words > 0 && words >= cells().filter(|cell| looks_like_a_number(cell)).count() {
        return None;
    }
    let is_code = |cell: &str| cell.bytes().all(|byte| byte.is_ascii_digit());
    let is_in_the_way = |cell: &str| {
        parse(cell, Reading::Measurement, delimiter != b',').is_none()
            && !stands_for_no_number(cell)
            && !is_code(cell)
    };
    if let Some(row) = table.rows.iter().position(|row| row.cell(column).as_str().is_some_and(is_in_the_way))
    {
        return Some(row);
    }
    for cell in table.rows.iter_mut().filter_map(|row| row.cells.get_mut(column)) {
        if cell.as_str().is_some_and(stands_for_no_number) {
            *cell = Value::Null;
        }
    }
    convert(table, column, Reading::Measurement);
    None
}
