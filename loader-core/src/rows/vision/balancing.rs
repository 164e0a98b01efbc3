//! Fills a group's rows so that each has about as much text, and as many image tokens, as the others.
//!
//! Ranks wait for the one with the most image patches, so even rows keep them in step without any communication. Saved
//! states depend on every step here.

use std::cmp::Reverse;

/// The first attempt has as few rows as would be filled to this many parts in a thousand.
const FIRST_FILL_PER_MILLE: u64 = 997;

/// The tokens of a chat, or of a row.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub text: u64,
    pub image: u64,
}

impl Load {
    pub fn total(self) -> u64 {
        self.text + self.image
    }
}

/// Places the chats in this order, each in the row that has least of what it brings.
///
/// Returns the chats of each row, or else the tokens of those for which there was no room.
fn attempt(chats: &[Load], order: &[usize], rows: usize, length: u64) -> Result<Vec<Vec<usize>>, u64> {
    let (mut loads, mut placed, mut left_over) = (vec![Load::default(); rows], vec![Vec::new(); rows], 0);
    for &number in order {
        let chat = chats[number];
        let fitting = loads.iter().enumerate().filter(|(_, row)| row.total() + chat.total() <= length);
        match fitting.min_by_key(|(_, row)| row.text * chat.text + row.image * chat.image) {
            Some((row, _)) => {
                loads[row].text += chat.text;
                loads[row].image += chat.image;
                placed[row].push(number);
            }
            None => left_over += chat.total(),
        }
    }
    if left_over == 0 { Ok(placed) } else { Err(left_over) }
}

/// Returns the numbers of the chats in each row. No chat may be longer than `length`.
///
/// Chats are placed longest first, and `rank` gives the length by which each is sorted.
pub fn balance(chats: &[Load], length: u64, rank: impl Fn(usize) -> u64) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..chats.len()).collect();
    order.sort_by_cached_key(|&number| Reverse(rank(number)));
    let tokens: u64 = chats.iter().map(|chat| chat.total()).sum();
    let mut rows = (tokens * 1000).div_ceil(length * FIRST_FILL_PER_MILLE);
    loop {
        match attempt(chats, &order, rows as usize, length) {
            Ok(placed) => return placed.into_iter().filter(|row| !row.is_empty()).collect(),
            // Adding all the rows that are lacking at once would often add too many.
            Err(left_over) => rows += left_over.div_ceil(4 * length),
        }
    }
}
