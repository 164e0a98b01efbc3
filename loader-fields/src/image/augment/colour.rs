//! Operations on each pixel by itself, with torchvision's arithmetic for uint8 tensors.

use loader_base::cpu::vectorised;

use super::planar::{Planar, WHITE, map_levels, max, min, truncated};

/// Levels are added up in 32 bits, this many at a time.
const SUMMED_AT_ONCE: usize = 1 << 16;

#[inline(always)]
fn grey([red, green, blue]: [f32; 3]) -> u8 {
    truncated(0.2989 * red + 0.587 * green + 0.114 * blue)
}

fn scale_and_shift(levels: &mut [u8], gain: f32, bias: f32) {
    map_levels(levels, |level| truncated(f32::from(level) * gain + bias));
}

pub(crate) fn brightness(image: &mut Planar, factor: f32) {
    scale_and_shift(&mut image.levels, factor, 0.0);
}

fn mean_grey(image: &mut Planar) -> f32 {
    let mut greys = std::mem::take(&mut image.spare);
    greys.resize(image.pixels(), 0);
    match image.colours() {
        None => greys.copy_from_slice(&image.levels),
        Some([red, green, blue]) => vectorised(
            #[inline(always)]
            || {
                for (((out, red), green), blue) in greys.iter_mut().zip(&*red).zip(&*green).zip(&*blue) {
                    *out = grey([f32::from(*red), f32::from(*green), f32::from(*blue)]);
                }
            },
        ),
    }
    let sum_of = |part: &[u8]| u64::from(part.iter().map(|&level| u32::from(level)).sum::<u32>());
    let sum: u64 = greys.chunks(SUMMED_AT_ONCE).map(sum_of).sum();
    image.spare = greys;
    sum as f32 / image.pixels() as f32
}

pub(crate) fn contrast(image: &mut Planar, factor: f32) {
    let mean = mean_grey(image);
    scale_and_shift(&mut image.levels, factor, mean * (1.0 - factor));
}

pub(crate) fn saturation(image: &mut Planar, factor: f32) {
    image.map_colours(
        #[inline(always)]
        |[red, green, blue]| {
            let bias = f32::from(grey([red, green, blue])) * (1.0 - factor);
            [
                truncated(red * factor + bias),
                truncated(green * factor + bias),
                truncated(blue * factor + bias),
            ]
        },
    );
}

pub(crate) fn grayscale(image: &mut Planar) {
    image.map_colours(
        #[inline(always)]
        |colour| [grey(colour); 3],
    );
}

/// Shifts the hue by `turn`, a share of the colour wheel from -0.5 to 0.5. Hues count in sixths of the wheel here.
pub(crate) fn hue(image: &mut Planar, turn: f32) {
    const SIXTHS: f32 = 6.0;
    let shift = turn * SIXTHS + SIXTHS;
    let wrapped = |hue: f32| if hue >= SIXTHS { hue - SIXTHS } else { hue };
    image.map_colours(
        #[inline(always)]
        |[red, green, blue]| {
            let value = max(red, max(green, blue));
            let chroma = value - min(red, min(green, blue));
            let (sector, rise) = if value == red {
                (0.0, green - blue)
            } else if value == green {
                (2.0, blue - red)
            } else {
                (4.0, red - green)
            };
            let hue = wrapped(wrapped(sector + rise / max(chroma, 1.0) + shift));
            let level = |offset: f32| {
                let place = wrapped(hue + offset);
                let level = value - chroma * max(0.0, min(1.0, min(place, 4.0 - place)));
                truncated(level * (255.999 / WHITE))
            };
            [level(5.0), level(3.0), level(1.0)]
        },
    );
}

pub(crate) fn solarize(image: &mut Planar, threshold: f32) {
    if let Ok(least) = u8::try_from(threshold.ceil() as u32) {
        map_levels(&mut image.levels, |level| if level >= least { !level } else { level });
    }
}

pub(crate) fn posterize(image: &mut Planar, bits: u32) {
    let mask = !u8::MAX.checked_shr(bits).unwrap_or(0);
    map_levels(&mut image.levels, |level| level & mask);
}

pub(crate) fn autocontrast(image: &mut Planar) {
    for plane in image.planes() {
        let (darkest, lightest) =
            plane.iter().fold((u8::MAX, 0), |(low, high), &it| (low.min(it), high.max(it)));
        if darkest < lightest {
            let gain = WHITE / f32::from(lightest - darkest);
            scale_and_shift(plane, gain, -f32::from(darkest) * gain);
        }
    }
}

pub(crate) fn equalize(image: &mut Planar) {
    for plane in image.planes() {
        // Neighbouring pixels are often equal. With a single table, each count would have to wait for the one before.
        let mut tables = [[0u32; 256]; 4];
        let (fours, rest) = plane.as_chunks::<4>();
        for levels in fours {
            tables.iter_mut().zip(levels).for_each(|(table, &level)| table[usize::from(level)] += 1);
        }
        rest.iter().for_each(|&level| tables[0][usize::from(level)] += 1);
        let counts: [u32; 256] = std::array::from_fn(|level| tables.iter().map(|table| table[level]).sum());

        let lightest = counts.iter().rfind(|&&count| count > 0).expect("an image has a pixel");
        let step = (plane.len() as u32 - lightest) / u32::from(u8::MAX);
        if step == 0 {
            continue;
        }
        let mut darker = 0;
        let new_levels = counts.map(|count| {
            let level = (darker + step / 2) / step;
            darker += count;
            level.min(u8::MAX.into()) as u8
        });
        plane.iter_mut().for_each(|level| *level = new_levels[usize::from(*level)]);
    }
}
