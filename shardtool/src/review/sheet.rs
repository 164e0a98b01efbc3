//! A contact sheet: some samples' images and masks side by side, over their keys, labels and captions.

use base64::Engine;
use foldhash::HashSet;
use font8x8::UnicodeFonts;
use loader_base::{Result, error, text};
use loader_fields::image;

const MAX_SAMPLES: usize = 48;
const MAX_PICTURES: usize = 3;
const MAX_TEXTS: usize = 3;
const MAX_LETTERS: usize = 500;
/// The side of a picture, and the space around it.
const TILE: usize = 192;
const MARGIN: usize = 4;
const TILES_ACROSS: usize = 6;
const GLYPH: usize = 8;
const LINE: usize = GLYPH + 3;
const LINES: usize = 7;
/// An image beside another is drawn as a mask if it has at most this many values.
const MAX_LABELS: usize = 64;
const RGB: usize = 3;
const WHITE: u8 = 255;

#[derive(Default)]
pub struct Sheet {
    cards: Vec<Card>,
    scratch: image::Scratch,
}

/// One sample.
struct Card {
    /// Squares of RGB.
    pictures: Vec<Vec<u8>>,
    /// The sample's key, followed by its labels and captions.
    texts: Vec<String>,
}

/// Returns a label's colour. Neighbouring labels get colours far apart, and 0 is black.
fn colour(label: u16) -> [u8; RGB] {
    [97u16, 173, 59].map(|step| label.wrapping_mul(step) as u8)
}

fn is_text(extension: &str) -> bool {
    matches!(extension.rsplit('.').next(), Some("txt" | "text" | "caption" | "transcript" | "cls"))
}

impl Sheet {
    pub fn is_full(&self) -> bool {
        self.cards.len() >= MAX_SAMPLES
    }

    pub fn add(&mut self, key: &[u8], members: &[(&str, &[u8])], classes: Option<&[String]>) {
        let mut images: Vec<_> = members.iter().filter(|(extension, _)| image::is_image(extension)).collect();
        images.sort_by_key(|(extension, _)| (extension.contains('.'), extension.ends_with("png")));
        let images = images.into_iter().take(MAX_PICTURES).enumerate();
        let pictures = images.filter_map(|(position, (_, data))| self.picture(data, position > 0)).collect();

        let describe = |(extension, data): &(&str, &[u8])| {
            let content: String = text::name(data).trim().chars().take(MAX_LETTERS).collect();
            let class = content
                .parse::<usize>()
                .ok()
                .filter(|_| *extension == "cls")
                .and_then(|label| classes?.get(label));
            format!("{extension}: {}", class.unwrap_or(&content))
        };
        let texts = members.iter().filter(|(extension, _)| is_text(extension)).take(MAX_TEXTS).map(describe);
        self.cards.push(Card {
            pictures,
            texts: [text::name(key).into_owned()].into_iter().chain(texts).collect(),
        });
    }

    fn picture(&mut self, data: &[u8], may_be_mask: bool) -> Option<Vec<u8>> {
        let labels =
            may_be_mask.then(|| image::label_thumbnail(data, TILE as u32, &mut self.scratch).ok()).flatten();
        match labels.filter(|labels| labels.iter().collect::<HashSet<_>>().len() <= MAX_LABELS) {
            Some(labels) => Some(labels.into_iter().flat_map(colour).collect()),
            None => image::thumbnail(data, TILE as u32, &mut self.scratch).ok(),
        }
    }

    /// Draws the sheet as a PNG. The font has Latin, Greek and Hiragana, and other letters are drawn as `?`.
    pub fn png(&self) -> Result<Vec<u8>> {
        let pictures = self.cards.iter().map(|card| card.pictures.len()).max().unwrap_or(0);
        let picture_height = if pictures == 0 { 0 } else { TILE + MARGIN };
        let tiles = if pictures == 0 { 2 } else { pictures };
        let (card_width, card_height) =
            (tiles * (TILE + MARGIN) + MARGIN, picture_height + LINES * LINE + MARGIN);
        let across = self.cards.len().clamp(1, TILES_ACROSS / tiles);
        let mut canvas =
            Canvas::new(across * card_width, self.cards.len().div_ceil(across).max(1) * card_height);
        for (number, card) in self.cards.iter().enumerate() {
            let (left, top) = (number % across * card_width + MARGIN, number / across * card_height + MARGIN);
            for (position, picture) in card.pictures.iter().enumerate() {
                canvas.draw_picture(left + position * (TILE + MARGIN), top, picture);
            }
            for (position, line) in wrap(&card.texts, tiles * TILE / GLYPH).iter().enumerate() {
                canvas.draw_text(left, top + picture_height + position * LINE, line);
            }
        }
        encode_png(&canvas.pixels, canvas.width)
    }

    pub(crate) fn html(&self) -> Result<String> {
        let mut page = String::from(
            "<!doctype html><meta charset=\"utf-8\"><title>Samples</title><style>body{display:flex;flex-wrap:wrap;\
             font:13px sans-serif}figure{margin:8px;width:min-content;min-width:192px;overflow-wrap:anywhere}\
             figure div{display:flex;gap:4px}p{margin:4px 0}</style>\n",
        );
        for card in &self.cards {
            page += "<figure><div>";
            for picture in &card.pictures {
                let encoded = base64::engine::general_purpose::STANDARD.encode(encode_png(picture, TILE)?);
                page += &format!("<img alt=\"\" src=\"data:image/png;base64,{encoded}\">");
            }
            page += "</div>";
            page.extend(
                card.texts
                    .iter()
                    .map(|text| format!("<p dir=\"auto\">{}</p>", html_escape::encode_text(text))),
            );
            page += "</figure>\n";
        }
        Ok(page)
    }
}

/// Wraps texts into lines of `width` letters. The lines are shared out, so that a long text hides no other.
fn wrap(texts: &[String], width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for (position, text) in texts.iter().enumerate() {
        let letters: Vec<char> = text.chars().map(|it| if it.is_whitespace() { ' ' } else { it }).collect();
        let room = (LINES - lines.len()) / (texts.len() - position);
        lines.extend(letters.chunks(width).take(room).map(String::from_iter));
    }
    lines
}

struct Canvas {
    width: usize,
    pixels: Vec<u8>,
}

impl Canvas {
    fn new(width: usize, height: usize) -> Self {
        Self { width, pixels: vec![WHITE; width * height * RGB] }
    }

    fn pixels_from(&mut self, x: usize, y: usize) -> &mut [u8] {
        &mut self.pixels[(y * self.width + x) * RGB..]
    }

    fn draw_picture(&mut self, left: usize, top: usize, picture: &[u8]) {
        for (y, row) in picture.chunks(TILE * RGB).enumerate() {
            self.pixels_from(left, top + y)[..row.len()].copy_from_slice(row);
        }
    }

    fn draw_text(&mut self, left: usize, top: usize, line: &str) {
        for (position, letter) in line.chars().enumerate() {
            for (y, bits) in glyph(letter).or_else(|| glyph('?')).into_iter().flatten().enumerate() {
                for x in (0..GLYPH).filter(|x| bits >> x & 1 == 1) {
                    self.pixels_from(left + position * GLYPH + x, top + y)[..RGB].fill(0);
                }
            }
        }
    }
}

fn glyph(letter: char) -> Option<[u8; GLYPH]> {
    let latin = font8x8::BASIC_FONTS.get(letter).or_else(|| font8x8::LATIN_FONTS.get(letter));
    latin.or_else(|| font8x8::GREEK_FONTS.get(letter)).or_else(|| font8x8::HIRAGANA_FONTS.get(letter))
}

fn encode_png(pixels: &[u8], width: usize) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    let mut encoder = png::Encoder::new(&mut out, width as u32, (pixels.len() / width / RGB) as u32);
    encoder.set_color(png::ColorType::Rgb);
    encoder
        .write_header()
        .and_then(|mut writer| writer.write_image_data(pixels))
        .map_err(|cause| error!(Internal, "cannot draw the sheet ({cause})"))?;
    Ok(out)
}
