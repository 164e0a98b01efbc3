//! Huffman decoding. Each code's length decides where the next begins, so the speed is that of one
//! chain of look-ups; all else is kept off that chain.

use super::frame::{Headers, ScanHeader};
use super::idct::PLACES;

/// The number of bits that one look-up decodes. The tables must stay small enough for the first-level cache.
const LOOK: u32 = 11;
const SKIP_LOOK: u32 = 12;
/// A run that is past the end of any block.
pub const END: u32 = 64;

/// This many zeros follow the data. That is more than one unit can consume, so the end is checked only once for each unit.
const SLACK: usize = 2048;

/// The coded data, without its stuffed bytes and restart markers.
#[derive(Default)]
pub struct Scan {
    bytes: Vec<u8>,
    /// Where each restart interval begins, and where the last ends.
    starts: Vec<usize>,
}

impl Scan {
    /// Takes the scan at the start of `data`, and returns the rest from the marker that ends it.
    pub fn read<'a>(&mut self, mut data: &'a [u8]) -> Option<&'a [u8]> {
        self.bytes.clear();
        self.bytes.try_reserve(data.len() + SLACK).ok()?;
        self.starts = vec![0];
        let rest = loop {
            let at = memchr::memchr(0xff, data)?;
            let marker = *data.get(at + 1)?;
            self.bytes.extend_from_slice(&data[..at + usize::from(marker == 0)]);
            match marker {
                0 => {}
                0xd0..=0xd7 if usize::from(marker & 7) == (self.starts.len() - 1) % 8 => {
                    self.starts.push(self.bytes.len())
                }
                _ => break &data[at..],
            }
            data = &data[at + 2..];
        };
        self.starts.push(self.bytes.len());
        self.bytes.resize(self.bytes.len() + SLACK, 0);
        Some(rest)
    }

    pub fn interval(&self, number: usize) -> Option<Bits<'_>> {
        Some(Bits {
            bytes: &self.bytes,
            next: *self.starts.get(number)?,
            end: *self.starts.get(number + 1)?,
            held: 0,
            count: 0,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Dc,
    Ac,
    /// The AC codes of a progressive file. One whose run is `END + n` is followed by `n` bits, and ends many blocks.
    Band,
}

pub struct HuffmanTable {
    stored: Vec<u8>,
    kind: Kind,
    /// By the next bits: the length of the code and its value together, then the run of zeros, then the
    /// mask of the value's bits. It is 0 if the code is longer.
    entries: [u32; 1 << LOOK],
    /// By the next bits: the length of all codes that are whole in them, with their values, and then
    /// the coefficients that those cover, plus 128 if the last is an end code.
    skips: [[u8; 2]; 1 << SKIP_LOOK],
    /// For each length: its last code plus one, at 16 bits, and what takes a code to its place in `all`.
    bounds: [(u32, i32); 17],
    all: Vec<u32>,
}

impl HuffmanTable {
    fn new(stored: &[u8], kind: Kind) -> Option<Box<Self>> {
        let (entries, skips, bounds) = ([0; _], [[0, 127]; _], [(0, 0); _]);
        let mut table =
            Box::new(Self { stored: stored.into(), kind, entries, skips, bounds, all: Vec::new() });
        let (mut symbols, mut code) = (stored[16..].iter(), 0u32);
        for (length, &count) in (1..=16).zip(stored) {
            let shift = table.all.len() as i32 - code as i32;
            for &symbol in symbols.by_ref().take(count.into()) {
                let (run, size) = (u32::from(symbol >> 4), u32::from(symbol & 15));
                (size <= 11 && code < 1 << length && (kind != Kind::Dc || run == 0)).then_some(())?;
                let (run, size) = match (size == 0 && run != 15, kind) {
                    (true, Kind::Band) => (END + run, run),
                    (true, _) => (END, 0),
                    (false, _) => (run, size),
                };
                let entry = (length + size) | run << 8 | ((1 << size) - 1) << 16;
                if let Some(spare) = LOOK.checked_sub(length) {
                    table.entries[(code << spare) as usize..][..1 << spare].fill(entry);
                }
                table.all.push(entry);
                code += 1;
            }
            table.bounds[length as usize] = (code << (16 - length), shift);
            code <<= 1;
        }
        for start in (0..1u32 << SKIP_LOOK).take_while(|_| kind == Kind::Ac) {
            let (mut used, mut covered) = (0, 0);
            while used < SKIP_LOOK && covered < 48 {
                let entry = table.entries[(start << (32 - SKIP_LOOK + used) >> (32 - LOOK)) as usize];
                let (length, run) = (entry & 0xff, entry >> 8 & 0xff);
                if entry == 0 || used + length - (entry >> 16).count_ones() > SKIP_LOOK {
                    break;
                }
                (used, covered) = (used + length, covered + if run == END { 128 } else { run + 1 });
                table.skips[start as usize] = [used as u8, covered as u8];
            }
        }
        Some(table)
    }

    #[inline(always)]
    fn entry(&self, bits: u64) -> Option<u32> {
        match self.entries[(bits >> (64 - LOOK)) as usize] {
            0 => self.long_entry((bits >> 48) as u32),
            entry => Some(entry),
        }
    }

    #[cold]
    #[inline(always)]
    fn long_entry(&self, bits: u32) -> Option<u32> {
        let length = (LOOK as usize + 1..=16).find(|&length| bits < self.bounds[length].0)?;
        self.all.get(((bits >> (16 - length)) as i32 + self.bounds[length].1) as usize).copied()
    }
}

/// The most recently used Huffman tables. They are kept because most images have the same ones.
#[derive(Default)]
pub struct HuffmanTables(Vec<Box<HuffmanTable>>);

impl HuffmanTables {
    /// Returns a table of each kind for the scan's first component, then for its second, and so on.
    pub(super) fn prepare(
        &mut self,
        headers: &Headers<'_>,
        scan: &ScanHeader,
        kinds: &[Kind],
    ) -> Option<Vec<&HuffmanTable>> {
        let find = |tables: &[Box<HuffmanTable>], stored: &[u8], kind| {
            tables.iter().position(|it| it.kind == kind && it.stored == stored)
        };
        let wanted = || scan.parts.iter().flat_map(|part| kinds.iter().map(|&kind| (part.1, kind)));
        for (numbers, kind) in wanted() {
            let stored = headers.code(numbers, kind)?;
            let table = find(&self.0, stored, kind)
                .map_or_else(|| HuffmanTable::new(stored, kind), |at| Some(self.0.remove(at)))?;
            self.0.truncate(11);
            self.0.insert(0, table);
        }
        wanted()
            .map(|(numbers, kind)| Some(&*self.0[find(&self.0, headers.code(numbers, kind)?, kind)?]))
            .collect()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Bits<'a> {
    bytes: &'a [u8],
    next: usize,
    end: usize,
    /// The next `count` bits, from the top.
    held: u64,
    count: u32,
}

impl Bits<'_> {
    /// Returns whether no bit has been taken from past the interval's end.
    pub fn is_inside(&self) -> bool {
        self.next - (self.count / 8) as usize <= self.end
    }

    /// Loads bits until at least 56 are held, which is enough for two codes with their values.
    #[inline(always)]
    fn refill(&mut self) -> Option<()> {
        self.held |=
            u64::from_be_bytes(*self.bytes.get(self.next..self.next + 8)?.first_chunk()?) >> self.count;
        self.next += (63 - self.count) as usize / 8;
        self.count |= 56;
        Some(())
    }

    #[inline(always)]
    fn drop_bits(&mut self, count: u8) {
        self.held = self.held.wrapping_shl(count.into());
        self.count -= u32::from(count);
    }

    /// Returns the run of zeros, and the value after it.
    #[inline(always)]
    fn symbol(&mut self, table: &HuffmanTable) -> Option<(usize, i16)> {
        self.symbol_and_bits(table).map(|(run, value, _)| (run, value))
    }

    /// Returns the same for a scan of a progressive file, and the bits that the value is stored as.
    #[inline(always)]
    pub(crate) fn band_symbol(&mut self, table: &HuffmanTable) -> Option<(usize, i16, u32)> {
        self.refill()?;
        self.symbol_and_bits(table)
    }

    /// Takes fewer than 64 plain bits, and returns them after those of `earlier`.
    #[inline(always)]
    pub(crate) fn append_to(&mut self, mut earlier: u64, mut count: u32) -> Option<u64> {
        loop {
            let now = count.min(self.count);
            earlier = earlier << now | self.held >> 1 >> (63 - now);
            self.drop_bits(now as u8);
            count -= now;
            if count == 0 {
                return Some(earlier);
            }
            self.refill()?;
        }
    }

    #[inline(always)]
    fn symbol_and_bits(&mut self, table: &HuffmanTable) -> Option<(usize, i16, u32)> {
        let entry = table.entry(self.held)?;
        let (mask, bits) = (entry >> 16, self.held.wrapping_shr(entry.wrapping_neg()) as u32);
        self.drop_bits(entry as u8);
        let value = std::hint::select_unpredictable(
            (bits & mask) * 2 > mask,
            bits & mask,
            (bits & mask).wrapping_sub(mask),
        );
        Some((usize::from((entry >> 8) as u8), value as i16, bits & mask))
    }

    #[inline(always)]
    pub(crate) fn dc(&mut self, table: &HuffmanTable, predicted: &mut i16) -> Option<i16> {
        self.refill()?;
        *predicted = predicted.wrapping_add(self.symbol(table)?.1);
        Some(*predicted)
    }

    /// Decodes one coefficient into the block, and returns its place in zigzag order.
    #[inline(always)]
    fn coefficient(&mut self, table: &HuffmanTable, after: usize, block: &mut [i16; 128]) -> Option<usize> {
        let (run, value) = self.symbol(table)?;
        let at = after + run + 1;
        block[usize::from(PLACES[at & 127]) & 127] = value;
        Some(at)
    }

    /// Writes a block's other coefficients over zeros. It follows [`dc`](Self::dc), and uses its bits.
    #[inline(always)]
    pub(crate) fn ac(&mut self, table: &HuffmanTable, block: &mut [i16; 128]) -> Option<()> {
        let mut at = self.coefficient(table, 0, block)?;
        while at < 63 {
            self.refill()?;
            at = self.coefficient(table, at, block)?;
            if at < 63 {
                at = self.coefficient(table, at, block)?;
            }
        }
        Some(())
    }

    /// Steps over some coefficients, and returns the place of the last one.
    #[inline(always)]
    fn skip(&mut self, table: &HuffmanTable, after: usize) -> Option<usize> {
        let [length, covered] = table.skips[(self.held >> (64 - SKIP_LOOK)) as usize];
        let at = after + usize::from(covered);
        // A full block has no end code, so near its end the later codes may be the next block's.
        if at < 63 || (covered >= 128 && at < 128 + 63) {
            self.drop_bits(length);
            return Some(at);
        }
        Some(after + self.symbol(table)?.0 + 1)
    }

    #[inline(always)]
    pub(crate) fn skip_ac(&mut self, table: &HuffmanTable) -> Option<()> {
        let mut at = self.skip(table, 0)?;
        while at < 63 {
            self.refill()?;
            at = self.skip(table, at)?;
            if at < 63 {
                at = self.skip(table, at)?;
            }
        }
        Some(())
    }
}
