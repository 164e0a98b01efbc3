//! RandomErasing. As in torchvision's recipes, it works on the output, after any normalising.

use std::f32::consts::TAU;

use loader_base::Result;
use loader_base::random::Generator;
use loader_core::codec::ArrayType;
use loader_format::Scalar;
use serde::Deserialize;

const ATTEMPTS: u32 = 10;

#[derive(Clone, Deserialize)]
pub struct Erasing {
    scale: [f64; 2],
    ratio: [f64; 2],
    /// One value, or one for each channel. With `None`, each element is drawn from a normal distribution.
    value: Option<Vec<f64>>,
}

/// Returns two independent draws from the standard normal distribution, by Box and Muller's method.
fn normal_pair(random: &mut Generator) -> [f32; 2] {
    let radius = libm::sqrtf(-2.0 * libm::logf((1.0 - random.uniform(0.0, 1.0)) as f32));
    let (sine, cosine) = libm::sincosf(TAU * random.uniform(0.0, 1.0) as f32);
    [radius * sine, radius * cosine]
}

impl Erasing {
    /// Returns the top, left, height and width of what to erase.
    fn rectangle(&self, height: usize, width: usize, random: &mut Generator) -> Option<[usize; 4]> {
        (0..ATTEMPTS).find_map(|_| {
            let area = (height * width) as f64 * random.uniform(self.scale[0], self.scale[1]);
            let ratio = libm::exp(random.uniform(libm::log(self.ratio[0]), libm::log(self.ratio[1])));
            let [rows, columns] = [area * ratio, area / ratio].map(|it| it.sqrt().round_ties_even() as usize);
            (rows < height && columns < width).then(|| {
                let [top, left] =
                    [height - rows, width - columns].map(|spare| random.below(spare as u64 + 1) as usize);
                [top, left, rows, columns]
            })
        })
    }

    /// Applies random erasing to `out`, whose type `array` has the shape `[H, W, C]`.
    pub fn apply(&self, out: &mut [u8], array: &ArrayType, random: &mut Generator) -> Result<()> {
        let (dtype, size) = (array.dtype, array.dtype.size());
        let &[height, width, channels] = &array.shape[..] else { unreachable!("masks are not augmented") };
        let Some([top, left, rows, columns]) = self.rectangle(height, width, random) else { return Ok(()) };
        let mut constant = vec![0; columns * channels * size];
        for (out, &value) in constant.chunks_exact_mut(size).zip(self.value.iter().flatten().cycle()) {
            dtype.write(Scalar::Float(value), out)?;
        }
        for row in out.chunks_exact_mut(width * channels * size).skip(top).take(rows) {
            let erased = &mut row[left * channels * size..][..constant.len()];
            if self.value.is_some() {
                erased.copy_from_slice(&constant);
                continue;
            }
            let noise = std::iter::repeat_with(|| normal_pair(random)).flatten();
            for (out, value) in erased.chunks_exact_mut(size).zip(noise) {
                dtype.write(Scalar::Float(value.into()), out)?;
            }
        }
        Ok(())
    }
}
