//! The numbers that buckets sort by. They are read as they are needed, and then kept, at four bytes each.

use std::sync::{Arc, OnceLock};

use loader_base::Result;
use loader_format::chosen::KEY;
use loader_format::values::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::Rows;
use crate::dataset::selection::Bitmap;

/// The samples whose values are read and kept together.
const BLOCK: u64 = 512;
/// Reading takes several times the memory of what is kept, so it takes this many blocks at a time.
const BLOCKS_AT_ONCE: usize = 4096;
/// This name means the width divided by the height, unless the data has a column of that name.
const ASPECT: &str = "aspect";

pub struct SortColumn {
    rows: Arc<dyn Rows>,
    name: String,
    /// The columns of the width and the height, if the value is their ratio.
    sides: Option<[String; 2]>,
    blocks: Box<[OnceLock<Box<[f32]>>]>,
}

/// Rounds up to an `f32`, so that a budget that holds for the rounded values also holds for the true ones.
pub(crate) fn rounded_up(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) < value { nearest.next_up() } else { nearest }
}

/// Returns the number that a value is sorted by. Equal texts get the same number, which sorts them together.
fn number_of(value: Value<'_>) -> f64 {
    match value {
        Value::Missing => f64::NAN,
        Value::Bool(truth) => u8::from(truth).into(),
        Value::Int(whole) => whole as f64,
        Value::Float(real) => real,
        Value::Text(text) => (xxh3_64(&text) >> (u64::BITS - f32::MANTISSA_DIGITS)) as f64,
    }
}

impl SortColumn {
    pub fn new(rows: Arc<dyn Rows>, name: &str) -> Result<Self> {
        let member = name.strip_suffix(ASPECT).filter(|member| member.is_empty() || member.ends_with('.'));
        let sides = member
            .filter(|_| !rows.dataset().has_chosen(name))
            .map(|it| [format!("{it}width"), format!("{it}height")]);
        let blocks = (0..rows.count().div_ceil(BLOCK)).map(|_| OnceLock::new()).collect();
        let column = Self { rows, name: name.into(), sides, blocks };
        column.read(&Bitmap::new())?;
        Ok(column)
    }

    pub fn is_text(&self) -> bool {
        self.name == KEY || self.rows.dataset().is_text_column(&self.name)
    }

    fn read(&self, numbers: &Bitmap) -> Result<Vec<f32>> {
        let column = |name: &str| self.rows.column(name, numbers);
        let Some([width, height]) = &self.sides else {
            return Ok(column(&self.name)?.iter().map(number_of).map(rounded_up).collect());
        };
        let (widths, heights) = (column(width)?, column(height)?);
        let ratio = |(width, height)| rounded_up(number_of(width) / number_of(height));
        Ok(widths.iter().zip(heights.iter()).map(ratio).collect())
    }

    /// Reads the values of these samples, unless they have been read before.
    pub fn load(&self, samples: impl Iterator<Item = u64>) -> Result<()> {
        let mut lacking: Vec<u64> = samples
            .map(|sample| sample / BLOCK)
            .filter(|&block| self.blocks[block as usize].get().is_none())
            .collect();
        lacking.sort_unstable();
        lacking.dedup();
        for blocks in lacking.chunks(BLOCKS_AT_ONCE) {
            let mut numbers = Bitmap::new();
            for block in blocks {
                numbers.insert_range(block * BLOCK..self.rows.count().min((block + 1) * BLOCK));
            }
            for (&block, values) in blocks.iter().zip(self.read(&numbers)?.chunks(BLOCK as usize)) {
                self.blocks[block as usize].get_or_init(|| values.into());
            }
        }
        Ok(())
    }

    /// Returns the value of a sample that was [loaded](Self::load), or NaN if it has none.
    #[inline]
    pub fn get(&self, sample: u64) -> f32 {
        self.blocks[(sample / BLOCK) as usize].get().expect("it was loaded")[(sample % BLOCK) as usize]
    }
}
