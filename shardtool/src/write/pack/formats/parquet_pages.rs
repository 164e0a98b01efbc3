//! Tells where in its file each large binary value of Parquet is.
//!
//! The library decodes a value to a slice of its page's buffer. So this notes each page that the library reads, and then
//! finds a value by its address. A value that is not found is copied, as all are in a pack that is not in place.

use std::sync::Arc;

use bytes::Bytes;
use loader_base::sync::Mutex;
use loader_format::in_place::{Placement, Reference, Source};
use parquet::basic::{Compression, ConvertedType, Type as PhysicalType};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length, RowGroupReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;

use super::parquet_file::ParquetFile;
use super::snappy::SnappyMap;

/// A shorter value is copied. Reading it would cost a whole block if it is compressed.
pub const MIN_IN_PLACE: usize = 2 << 10;

/// The places of a row's values, by the addresses of their bytes.
pub type Places = Vec<(usize, Vec<Placement>)>;

/// Returns whether a column holds bytes that are not text.
pub fn is_binary(chunk: &ColumnChunkMetaData) -> bool {
    let is_bytes =
        matches!(chunk.column_type(), PhysicalType::BYTE_ARRAY | PhysicalType::FIXED_LEN_BYTE_ARRAY);
    is_bytes && chunk.column_descr().converted_type() == ConvertedType::NONE
}

pub fn can_be_read_in_parts(chunk: &ColumnChunkMetaData) -> bool {
    matches!(chunk.compression(), Compression::UNCOMPRESSED | Compression::SNAPPY)
}

struct NotedPage {
    /// Holding the buffer keeps its addresses from being used again.
    buffer: Bytes,
    form: PageForm,
}

enum PageForm {
    /// The buffer is the bytes of the file from this offset on.
    Plain(u64),
    /// The buffer has so many bytes of levels, and then what the stream decompresses to.
    Snappy(u64, SnappyMap),
}

/// The pages of one row group that may still have values to give.
#[derive(Clone, Default)]
pub struct NotedPages(Arc<Mutex<Vec<NotedPage>>>);

impl NotedPages {
    fn note(&self, page: &Page, offset: u64, stored: Bytes) {
        let buffer = page.buffer().clone();
        let levels = match page {
            Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
                u64::from(*def_levels_byte_len) + u64::from(*rep_levels_byte_len)
            }
            _ => 0,
        };
        let form = match stored.get(levels as usize..) {
            _ if buffer.as_ptr() == stored.as_ptr() => Some(PageForm::Plain(offset)),
            stream => stream
                .and_then(|it| SnappyMap::new(it, offset + levels))
                .map(|it| PageForm::Snappy(levels, it)),
        };
        let mut pages = self.0.lock();
        pages.retain(|page| !page.buffer.is_unique());
        pages.extend(form.map(|form| NotedPage { buffer, form }));
    }

    /// Returns where the large values of a row are.
    pub fn places(&self, row: &Row, source: &Arc<Source>) -> Places {
        let mut places = Places::new();
        row.get_column_iter().for_each(|(_, field)| self.add_places(field, source, &mut places));
        places
    }

    fn add_places(&self, field: &Field, source: &Arc<Source>, places: &mut Places) {
        match field {
            Field::Group(group) => places.extend(self.places(group, source)),
            Field::ListInternal(list) => {
                list.elements().iter().for_each(|it| self.add_places(it, source, places))
            }
            Field::Bytes(bytes) if bytes.len() >= MIN_IN_PLACE => {
                let place = |(start, reference)| Placement { start, source: source.clone(), reference };
                let references = self.references(bytes.data()).unwrap_or_default();
                places.push((bytes.data().as_ptr().addr(), references.into_iter().map(place).collect()));
            }
            _ => {}
        }
    }

    fn references(&self, value: &[u8]) -> Option<Vec<(u64, Reference)>> {
        let pages = self.0.lock();
        let page = pages.iter().rfind(|page| page.buffer.as_ptr_range().contains(&value.as_ptr()))?;
        let (start, length) =
            ((value.as_ptr().addr() - page.buffer.as_ptr().addr()) as u64, value.len() as u64);
        Some(match &page.form {
            PageForm::Plain(offset) => vec![(0, Reference::plain(offset + start..offset + start + length))],
            PageForm::Snappy(levels, map) => {
                let start = start.checked_sub(*levels)?;
                map.references(start..start + length)
            }
        })
    }
}

/// A row group, whose pages are noted if `pages` is given.
pub struct RowGroup<'a> {
    pub file: &'a Arc<ParquetFile>,
    pub metadata: &'a RowGroupMetaData,
    pub pages: Option<&'a NotedPages>,
}

impl RowGroupReader for RowGroup<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> Result<Box<dyn PageReader>> {
        let (chunk, rows) = (self.metadata.column(column), self.metadata.num_rows().try_into()?);
        let Some(pages) = self.pages.filter(|_| is_binary(chunk) && can_be_read_in_parts(chunk)) else {
            return Ok(Box::new(SerializedPageReader::new(self.file.clone(), chunk, rows, None)?));
        };
        let file = Arc::new(WatchedFile { file: self.file.clone(), latest: Mutex::default() });
        let reader = SerializedPageReader::new(file.clone(), chunk, rows, None)?;
        Ok(Box::new(NotingReader { reader, file, pages: pages.clone() }))
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

/// A file that remembers the latest bytes that were asked of it, which are those of the latest page.
struct WatchedFile {
    file: Arc<ParquetFile>,
    latest: Mutex<Option<(u64, Bytes)>>,
}

impl Length for WatchedFile {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for WatchedFile {
    type T = <ParquetFile as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.file.get_bytes(start, length).inspect(|bytes| *self.latest.lock() = Some((start, bytes.clone())))
    }
}

struct NotingReader {
    reader: SerializedPageReader<WatchedFile>,
    file: Arc<WatchedFile>,
    pages: NotedPages,
}

impl Iterator for NotingReader {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

impl PageReader for NotingReader {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let page = self.reader.get_next_page()?;
        if let (Some(page), Some((offset, stored))) = (&page, self.file.latest.lock().take()) {
            self.pages.note(page, offset, stored);
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.reader.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.reader.skip_next_page()
    }
}
