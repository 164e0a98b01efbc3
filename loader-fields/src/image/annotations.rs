//! Boxes and points that follow an image's crop and flips, and the matrix that does so.
//!
//! Places are measured from the edges of pixels, as COCO's and torchvision's boxes are.

use loader_base::text::excerpt;
use loader_base::{Result, ensure, error};
use loader_core::codec::{ArrayType, Cell, Codec, Cost, Input, Needs, Outcome, Output};
use loader_format::json_path::{self, Unmatched};
use loader_format::npy::MAGIC;
use loader_format::{Dtype, Scalar, json};
use serde::Deserialize;
use serde_json::Value;

use super::USUAL_MEMBERS;
use super::framing::Framing;
use super::geometry::View;
use super::shared::SampleImages;
use crate::{npy, text};

const PARSE_COST: Cost = Cost { fixed_ns: 0.0, ns_per_stored_byte: 5.0, expands: false };
/// A relative coordinate may lie a little outside its image. A larger value than this must be a number of pixels.
const LARGEST_SHARE: f64 = 2.0;

#[derive(Deserialize)]
pub struct Boxes {
    framing: Framing,
    /// The field's name, which its labels and its index use to find it.
    name: String,
    format: BoxFormat,
    /// Whether coordinates are fractions of the width and height.
    relative: bool,
    /// The shortest side of a box that is kept, in the output's pixels.
    min_size: f64,
    /// Whether to keep the boxes that COCO marks with `iscrowd`.
    #[serde(default)]
    crowd: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum BoxFormat {
    Xywh,
    Xyxy,
    Cxcywh,
}

/// The labels of the boxes that a field has kept.
#[derive(Deserialize)]
pub struct BoxLabels {
    of: String,
}

/// The places of the boxes that a field has kept, among all those that are stored.
#[derive(Deserialize)]
pub struct BoxIndex {
    of: String,
}

#[derive(Deserialize)]
pub struct Points {
    framing: Framing,
    /// Whether each has a third number, which is 0 for a point that cannot be seen.
    has_visibility: bool,
    /// For each of an object's points, the one that takes its place in a mirrored image.
    flip_order: Option<Vec<usize>>,
    relative: bool,
}

#[derive(Deserialize)]
pub struct Matrix {
    framing: Framing,
}

/// Records, for each field of boxes in a sample so far, which boxes it has kept.
#[derive(Default)]
pub(super) struct KeptBoxes(Vec<(String, Vec<bool>)>);

impl KeptBoxes {
    pub fn of(&self, field: &str) -> &[bool] {
        self.0.iter().find(|(name, _)| name == field).map_or(&[], |(_, is_kept)| is_kept)
    }
}

/// The value at a field's path, and what the JSON around it says about it.
pub(super) struct Annotations {
    pub value: Value,
    /// The width and height of the image that COCO's annotations were made for.
    pub stated_size: Option<[f64; 2]>,
    /// For each object, whether it has a true `iscrowd` beside the value.
    is_crowd: Vec<bool>,
}

/// An array of any shape, and what the JSON around it says about it.
#[derive(Default)]
struct Numbers {
    shape: Vec<usize>,
    values: Vec<f64>,
    stated_size: Option<[f64; 2]>,
    is_crowd: Vec<bool>,
}

impl Annotations {
    pub fn read(input: &Input<'_>) -> Result<Option<Self>> {
        let (document, path) = (text::unicode(input.data)?, input.path.unwrap_or_default());
        let crowd_path = path.rfind('.').map_or("", |dot| &path[..=dot]).to_owned() + "iscrowd";
        let mut paths = vec![input.path];
        paths.extend(input.path.map(|_| Some(&*crowd_path)));
        if path.split('.').next() == Some("annotations") {
            paths.extend([Some("width"), Some("height")]);
        }
        let mut found = json_path::select_each(&document, paths, Unmatched::Nulls)?.into_iter();
        let Some(text) = found.next().flatten() else {
            return refuse_path_into_prose(&document, path).map(|()| None);
        };
        let value = serde_json::from_str(&json::mark_non_finite(&text)?)
            .map_err(|cause| error!(Sample, "its annotations are not valid JSON ({cause})"))?;
        let mut values = found.map(|text| json::parse(&text?));
        let crowd = values.next().flatten().unwrap_or_default();
        let mut side = || values.next()??.as_f64().filter(|&side| side > 0.0);
        let is_true = |flag: &Value| *flag == 1 || *flag == 1.0 || *flag == true;
        Ok(Some(Self {
            value,
            stated_size: side().zip(side()).map(Into::into),
            is_crowd: crowd.as_array().into_iter().flatten().map(is_true).collect(),
        }))
    }
}

/// Refuses a path that has no value because it runs into text that is not JSON.
fn refuse_path_into_prose(document: &str, path: &str) -> Result<()> {
    for start in path.match_indices('.').map(|(dot, _)| &path[..dot]) {
        let found = json_path::select(document, Some(start), Unmatched::Missing)?;
        let text = found.and_then(|found| serde_json::from_str::<String>(&found).ok());
        ensure!(
            text.is_none_or(|text| json::parse(&text).is_some()),
            Sample,
            "the value at {start:?} is text and not valid JSON, so a path cannot enter it"
        );
    }
    Ok(())
}

/// Returns how many of the stored numbers span the width and the height of an image of this size.
///
/// Images are often made smaller after they were annotated, so the size that COCO states comes first.
pub(super) fn extent(
    stated_size: Option<[f64; 2]>,
    [width, height]: [f64; 2],
    is_relative: bool,
) -> Result<[f64; 2]> {
    let Some([stated_width, stated_height]) = stated_size else {
        return Ok(if is_relative { [1.0; 2] } else { [width, height] });
    };
    // Rounding each side by up to a pixel changes the proportions this much.
    let slack = 1.0 / width.min(stated_width) + 1.0 / height.min(stated_height);
    let is_turned = [width, height] == [stated_height, stated_width] && width != height;
    ensure!(
        !is_turned && (width * stated_height / (height * stated_width)).ln().abs() <= slack,
        Sample,
        "it was annotated at {stated_width}x{stated_height}, but the image is {width}x{height}; correct the \
         width and height, or if EXIF turns the image and the annotations ignore that, give it exif=False"
    );
    Ok(if is_relative { [1.0; 2] } else { [stated_width, stated_height] })
}

impl Numbers {
    fn read(input: &Input<'_>) -> Result<Option<Self>> {
        if input.data.starts_with(MAGIC) {
            let npy::Elements { array, data } = npy::read(input.data)?;
            let mut values = vec![0f64; data.len() / array.dtype.size()];
            array.dtype.convert(&data, Dtype::Float64, bytemuck::cast_slice_mut(&mut values))?;
            ensure!(values.iter().all(|it| it.is_finite()), Sample, "it holds a number that is not finite");
            return Ok(Some(Self { shape: array.shape, values, ..Self::default() }));
        }
        let Some(Annotations { value, stated_size, is_crowd }) = Annotations::read(input)? else {
            return Ok(None);
        };
        let firsts = std::iter::successors(value.as_array(), |items| items.first()?.as_array());
        let mut numbers =
            Self { shape: firsts.map(Vec::len).collect(), values: Vec::new(), stated_size, is_crowd };
        numbers.add(&value, 0).map(|()| Some(numbers))
    }

    fn extent(&self, size: [f64; 2], is_relative: bool) -> Result<[f64; 2]> {
        extent(self.stated_size.filter(|_| !self.values.is_empty()), size, is_relative)
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<()> {
        match (value, self.shape.get(depth)) {
            (Value::Array(items), Some(&length)) if items.len() == length => {
                items.iter().try_for_each(|item| self.add(item, depth + 1))
            }
            (Value::Number(number), None) => {
                self.values.extend(number.as_f64());
                Ok(())
            }
            _ => {
                let advice = match value {
                    Value::Null => "check that each object has the path",
                    Value::String(_) => "store numbers and not text, and give classes as their numbers",
                    Value::Object(_) => "extend the path to the numbers, or store them as a list",
                    _ => "store one flat list of objects",
                };
                let found = excerpt(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                Err(error!(
                    Sample,
                    "it holds {found} among what must be lists of numbers, all of one length; {advice}"
                ))
            }
        }
    }
}

/// Returns the size of the image that a field is like, and its views.
pub(super) fn image_of(
    framing: &Framing,
    input: &mut Input<'_>,
    bucket: usize,
) -> Result<([f64; 2], Vec<View>)> {
    let size = input.per_sample.get::<SampleImages>().sizes.of(input.key);
    let size = size.ok_or_else(|| error!(Sample, "the image that it is like is missing"))?;
    Ok((size.map(f64::from), framing.views(size, input.key, bucket)?))
}

fn write_as(dtype: Dtype, values: &[f64], shape: Vec<usize>, cell: &mut Cell<'_>) -> Result<Outcome> {
    let out = cell.reserve_array(ArrayType { dtype, shape })?;
    Dtype::Float64.convert(bytemuck::cast_slice(values), dtype, out).map(|()| Outcome::Written)
}

/// Writes the values of the boxes that were kept, as int64.
fn write_kept(values: &[f64], is_kept: &[bool], cell: &mut Cell<'_>) -> Result<Outcome> {
    let kept: Vec<f64> = values.iter().zip(is_kept).filter_map(|(&it, keep)| keep.then_some(it)).collect();
    write_as(Dtype::Int64, &kept, vec![kept.len()], cell)
}

pub(super) fn check_is_a_share(place: f64) -> Result<()> {
    ensure!(
        place <= LARGEST_SHARE,
        Data,
        "{place} is no share of the image; for pixels, leave out relative=True"
    );
    Ok(())
}

/// Converts coordinates along one axis from their stored form to the output's pixels, and back.
pub(super) struct Scale {
    pub factor: f64,
    pub shift: f64,
    pub window: f64,
    unit: f64,
}

impl Scale {
    /// Returns the scales for x and y. `extent` is the image's width and height in the stored numbers, and `size` the same
    /// in pixels.
    pub fn both(view: &View, size: [f64; 2], extent: [f64; 2], relative: bool) -> [Self; 2] {
        let windows = [view.x.window, view.y.window].map(f64::from);
        std::array::from_fn(|axis| {
            let ([factor, shift], window) = (view.mapping()[axis], windows[axis]);
            let unit = if relative { window } else { 1.0 };
            Self { factor: factor * (size[axis] / extent[axis]), shift, window, unit }
        })
    }

    pub fn apply(&self, place: f64) -> f64 {
        place * self.factor + self.shift
    }
}

impl BoxFormat {
    /// Returns a box's two numbers along one axis, as its start and its end.
    fn to_ends(self, [first, second]: [f64; 2]) -> [f64; 2] {
        match self {
            Self::Xywh => [first, first + second],
            Self::Xyxy => [first, second],
            Self::Cxcywh => [first - second / 2.0, first + second / 2.0],
        }
    }

    fn of_ends(self, [start, end]: [f64; 2]) -> [f64; 2] {
        match self {
            Self::Xywh => [start, end - start],
            Self::Xyxy => [start, end],
            Self::Cxcywh => [start.midpoint(end), end - start],
        }
    }
}

impl Boxes {
    /// Returns a box's two numbers along one axis in the output, unless too little of it is left there.
    fn moved(&self, stored: [f64; 2], scale: &Scale, side: f64) -> Result<Option<[f64; 2]>> {
        let [start, end] = self.format.to_ends(stored);
        ensure!(start <= end, Sample, "a box ends at {end}, before it begins at {start}; check format=");
        let [one, other] =
            [start, end].map(|place| scale.apply(place.clamp(0.0, side)).clamp(0.0, scale.window));
        let ends = [one.min(other), one.max(other)];
        Ok((ends[1] - ends[0] >= self.min_size).then(|| self.format.of_ends(ends.map(|it| it / scale.unit))))
    }
}

impl Codec for Boxes {
    fn output(&self) -> Output {
        Output::Arrays
    }

    fn cost(&self) -> Cost {
        PARSE_COST
    }

    fn decode(&self, mut input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Some(numbers) = Numbers::read(&input)? else { return Ok(Outcome::NoValue) };
        let Numbers { shape, values, is_crowd, .. } = &numbers;
        ensure!(
            matches!(shape[..], [0] | [4] | [_, 4]),
            Sample,
            "its shape is {shape:?}, and boxes need [N, 4]; store one flat list of them, and any classes apart for labels="
        );
        let are_shares = values.iter().all(|&it| it <= 1.0) && values.iter().any(|&it| it.fract() != 0.0);
        ensure!(
            self.relative || !are_shares,
            Data,
            "its boxes lie within one pixel; for shares of the image, give relative=True"
        );

        if self.relative {
            values.iter().copied().try_for_each(check_is_a_share)?;
        }

        let (size, views) = image_of(&self.framing, &mut input, cell.bucket)?;
        let extent = numbers.extent(size, self.relative)?;
        let [across, down] = Scale::both(&views[0], size, extent, self.relative);
        let (mut moved, mut is_kept) = (Vec::new(), Vec::new());
        for (number, &[x, y, other_x, other_y]) in values.as_chunks().0.iter().enumerate() {
            let horizontal = self.moved([x, other_x], &across, extent[0])?;
            let vertical = self.moved([y, other_y], &down, extent[1])?;
            let both = horizontal.zip(vertical).filter(|_| self.crowd || is_crowd.get(number) != Some(&true));
            moved.extend(both.into_iter().flat_map(|(x, y)| [x[0], y[0], x[1], y[1]]));
            is_kept.push(both.is_some());
        }
        input.per_sample.get::<KeptBoxes>().0.push((self.name.clone(), is_kept));
        write_as(Dtype::Float32, &moved, vec![moved.len() / 4, 4], cell)
    }

    fn needs(&self) -> Needs {
        Needs { fill_dtype: Some(Dtype::Float32), ..Needs::default() }
    }

    fn fill(&self, _: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        write_as(Dtype::Float32, &[], vec![0, 4], cell).map(drop)
    }
}

impl Codec for BoxLabels {
    fn output(&self) -> Output {
        Output::Arrays
    }

    fn cost(&self) -> Cost {
        PARSE_COST
    }

    /// Decodes the labels. Their member may be missing, in which case `input.data` is empty.
    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let numbers = if input.data.is_empty() { None } else { Numbers::read(&input)? };
        let labels = numbers.map(|numbers| numbers.values).unwrap_or_default();
        let is_kept = input.per_sample.get::<KeptBoxes>().of(&self.of);
        ensure!(
            labels.len() == is_kept.len(),
            Sample,
            "there are {} labels for {} boxes; check that labels= names a member or a path that the sample has",
            labels.len(),
            is_kept.len()
        );
        write_kept(&labels, is_kept, cell)
    }
}

impl Codec for BoxIndex {
    fn output(&self) -> Output {
        Output::Arrays
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let is_kept = input.per_sample.get::<KeptBoxes>().of(&self.of);
        let positions: Vec<f64> = (0..is_kept.len()).map(|position| position as f64).collect();
        write_kept(&positions, is_kept, cell)
    }
}

impl Points {
    fn numbers_each(&self) -> usize {
        2 + usize::from(self.has_visibility)
    }

    /// Gives each object's points the order for this view. `shape` ends with those points and their numbers.
    fn reorder(&self, values: &mut [f64], shape: &[usize], view: &View) -> Result<()> {
        let Some(order) = self.flip_order.as_ref().filter(|_| !values.is_empty()) else { return Ok(()) };
        let (each, points) = (self.numbers_each(), shape.iter().rev().nth(1).copied().unwrap_or(1));
        ensure!(
            points == order.len(),
            Sample,
            "an object has {points} points, and flip_order {}",
            order.len()
        );
        if view.flip == view.vflip {
            return Ok(());
        }
        for object in values.chunks_exact_mut(points * each) {
            let mirrored: Vec<f64> =
                order.iter().flat_map(|point| &object[point * each..][..each]).copied().collect();
            object.copy_from_slice(&mirrored);
        }
        Ok(())
    }
}

impl Codec for Points {
    fn output(&self) -> Output {
        Output::Arrays
    }

    fn cost(&self) -> Cost {
        PARSE_COST
    }

    fn decode(&self, mut input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let Some(numbers) = Numbers::read(&input)? else { return Ok(Outcome::NoValue) };
        let (size, views) = image_of(&self.framing, &mut input, cell.bucket)?;
        let scales = Scale::both(&views[0], size, numbers.extent(size, self.relative)?, self.relative);
        let Numbers { mut shape, mut values, .. } = numbers;
        let (each, last) = (self.numbers_each(), shape.pop().unwrap_or(1));
        ensure!(
            last.is_multiple_of(each),
            Sample,
            "its lists have {last} numbers, and a point has {each}; check format="
        );
        shape.extend((last != each).then_some(last / each).into_iter().chain([each]));

        for point in values.chunks_exact_mut(each) {
            // COCO puts a point that nobody has marked at the origin.
            if self.has_visibility && point == [0.0; 3] {
                continue;
            }
            if self.relative {
                point[..2].iter().copied().try_for_each(check_is_a_share)?;
            }
            let mut is_inside = true;
            for (place, scale) in point.iter_mut().zip(&scales) {
                let moved = scale.apply(*place);
                is_inside &= (0.0..=scale.window).contains(&moved);
                *place = moved / scale.unit;
            }
            if self.has_visibility && !is_inside {
                point[2] = 0.0;
            }
        }
        self.reorder(&mut values, &shape, &views[0])?;
        write_as(Dtype::Float32, &values, shape, cell)
    }

    fn needs(&self) -> Needs {
        Needs { fill_dtype: Some(Dtype::Float32), ..Needs::default() }
    }

    fn fill(&self, _: Scalar, cell: &mut Cell<'_>) -> Result<()> {
        write_as(Dtype::Float32, &[], vec![0, self.numbers_each()], cell).map(drop)
    }
}

impl Codec for Matrix {
    fn output(&self) -> Output {
        Output::Fixed(ArrayType { dtype: Dtype::Float32, shape: self.framing.shape(&[2, 3]) })
    }

    fn cost(&self) -> Cost {
        Cost::default()
    }

    fn decode(&self, mut input: Input<'_>, cell: &mut Cell<'_>) -> Result<Outcome> {
        let (_, views) = image_of(&self.framing, &mut input, cell.bucket)?;
        let matrix = |[[across, left], [down, top]]: [[f64; 2]; 2]| [across, 0.0, left, 0.0, down, top];
        let values: Vec<f64> = views.iter().map(View::mapping).flat_map(matrix).collect();
        write_as(Dtype::Float32, &values, self.framing.shape(&[2, 3]), cell)
    }

    fn needs(&self) -> Needs {
        Needs { usual_members: Some(USUAL_MEMBERS), ..Needs::default() }
    }
}
