//! Some of a dataset's sample numbers, as a compressed bitmap in which the Nth is quick to find.

use roaring::RoaringBitmap;
pub use roaring::RoaringTreemap as Bitmap;

/// Every number is marked until there are this many marks. Then they are spaced out.
const DENSE_MARKS: u64 = 1 << 20;
const MAX_SPACING: u64 = 32;
/// The bytes of a mask that cover one `RoaringBitmap`.
const MASK_PART: usize = 1 << 29;

pub struct Selection {
    bitmap: Bitmap,
    /// Every `spacing`th number, since the bitmap itself finds the Nth only by counting from its start.
    marks: Vec<u64>,
    spacing: u64,
}

/// Returns the set bits of a mask, whose bytes have their lowest bit first.
pub fn bitmap_of_mask(mask: &[u8]) -> Bitmap {
    let parts = (0..).zip(mask.chunks(MASK_PART).map(|part| RoaringBitmap::from_lsb0_bytes(0, part)));
    Bitmap::from_bitmaps(parts.filter(|(_, part)| !part.is_empty()))
}

pub(crate) fn bitmap_of_all(samples: u64) -> Bitmap {
    let mut bitmap = Bitmap::new();
    bitmap.insert_range(0..samples);
    bitmap
}

/// Returns those of the numbers that lie in a range, counted from its start.
pub(crate) fn numbers_in(numbers: &Bitmap, range: std::ops::Range<u64>) -> Bitmap {
    let mut later = numbers.iter();
    later.advance_to(range.start);
    later.take_while(|&number| number < range.end).map(|number| number - range.start).collect()
}

impl Selection {
    pub fn new(mut bitmap: Bitmap) -> Self {
        bitmap.optimize();
        let spacing = bitmap.len().div_ceil(DENSE_MARKS).clamp(1, MAX_SPACING);
        let mut marks = Vec::with_capacity(bitmap.len().div_ceil(spacing) as usize);
        marks.extend(bitmap.iter().step_by(spacing as usize));
        Self { bitmap, marks, spacing }
    }

    pub fn bitmap(&self) -> &Bitmap {
        &self.bitmap
    }

    fn numbers_from(&self, mark: u64) -> impl Iterator<Item = u64> {
        let mut numbers = self.bitmap.iter();
        numbers.advance_to(mark);
        numbers
    }

    /// Returns the number at this position, counting from 0.
    #[inline]
    pub fn number(&self, position: u64) -> u64 {
        let mark = self.marks[(position / self.spacing) as usize];
        match position % self.spacing {
            0 => mark,
            beyond => self.numbers_from(mark).nth(beyond as usize).expect("the position is inside"),
        }
    }

    /// Returns the position of a number, if it is selected.
    pub fn position(&self, number: u64) -> Option<u64> {
        let mark = self.marks.partition_point(|&mark| mark <= number).checked_sub(1)?;
        let mut nearby = self.numbers_from(self.marks[mark]).take(self.spacing as usize);
        Some(mark as u64 * self.spacing + nearby.position(|other| other == number)? as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_numbers_agree_with_a_list() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, longest_gap) in [(1, 5), (1000, 1 << 33), (3 * DENSE_MARKS, 3)] {
            let mut last = 0;
            let mut next = || {
                last += random.u64(1..=longest_gap);
                last
            };
            let numbers: Vec<u64> = (0..count).map(|_| next()).collect();
            let selection = Selection::new(numbers.iter().collect());
            for _ in 0..2000 {
                let position = random.u64(..count);
                let number = numbers[position as usize];
                assert_eq!(selection.number(position), number);
                for other in [number - 1, number, number + 1] {
                    assert_eq!(
                        selection.position(other),
                        numbers.binary_search(&other).ok().map(|it| it as u64)
                    );
                }
            }
        }
    }
}
