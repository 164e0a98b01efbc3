//! Members of samples, through the fields that decode them.

use std::sync::{Arc, LazyLock};

use loader_core::codec::{Field, Fields};
use loader_core::driver::{Driver, Settings};
use loader_core::order::{Batching, Row};
use loader_core::plan::{BatchPlan, Read};
use loader_fields::NamedCodec;
use loader_format::measure::{Ends, Medium};
use loader_format::tar::write_member;
use serde_json::{Value, json};

use crate::accepted;
use crate::stored::DATASET;

/// Larger images are valid, but would slow the fuzzer down.
const MOST_PIXELS: i64 = 1 << 13;
/// The image that fuzzed boxes and points belong to.
const PHOTO: &[u8] = include_bytes!("../../tests/data/arithmetic.jpg");

/// A field over the fuzzed member.
fn field(codec: Value, path: Option<&str>) -> Field {
    let spec = json!({"name": "x", "extensions": ["x"], "path": path, "missing": "error", "codec": codec});
    let field: Field<NamedCodec> = serde_json::from_value(spec).expect("the codec's options are right");
    field.resolve(NamedCodec::into_codec)
}

fn geometry(size: Option<u32>, crop: Option<&str>) -> Value {
    let size = size.map(|side| [side, side]);
    json!({"size": size, "crop": crop, "scale": [0.01, 1], "ratio": [0.5, 2], "hflip": 0.5, "vflip": 0.5})
}

fn picture(geometry: Value, mode: &str, is_fast_and_turned: bool) -> Field {
    let options = json!({
        "geometry": geometry, "interpolation": "bilinear", "mode": mode, "fill": 0, "sizes": [],
        "fast": is_fast_and_turned, "exif": is_fast_and_turned,
    });
    field(json!({ "image": options }), None)
}

fn driver(fields: Vec<Field>) -> Arc<Driver> {
    let settings = Settings { threads: Some(1), ..Settings::new(Batching::new(1)) };
    Driver::new(DATASET.data.clone(), Fields::Named(fields), settings).expect("the fields are right")
}

fn drivers<const N: usize>(fields: [Field; N]) -> Vec<Arc<Driver>> {
    fields.into_iter().map(|field| driver(vec![field])).collect()
}

fn decode(drivers: &[Arc<Driver>], input: &[u8]) {
    let mut sample = Vec::new();
    write_member(&mut sample, b"a.x", input);
    write_member(&mut sample, b"a.jpg", PHOTO);
    for driver in drivers {
        // The epoch chooses the crop.
        let row = Row::new(0, 0, input.len() as u64);
        let mut plan = BatchPlan::new(driver.cursor(), driver.cursor());
        plan.push(row, [Read::Ready(sample.clone().into())]);
        accepted(driver.pipeline().decode(plan, 1));
    }
}

pub fn image(input: &[u8]) {
    static DRIVERS: LazyLock<Vec<Arc<Driver>>> = LazyLock::new(|| {
        drivers([
            picture(geometry(None, None), "RGBA", false),
            picture(geometry(Some(40), Some("random_resized")), "RGB", false),
            picture(geometry(Some(4), Some("random_resized")), "L", true),
        ])
    });
    let measures = Medium::Image.describe(Ends::of(input)).0;
    if measures.width.unwrap_or(0).saturating_mul(measures.height.unwrap_or(0)) <= MOST_PIXELS {
        decode(&DRIVERS, input);
    }
}

pub fn audio(input: &[u8]) {
    static DRIVERS: LazyLock<Vec<Arc<Driver>>> = LazyLock::new(|| {
        let sound = |rate: Option<u32>, seconds: Option<f64>, crop: &str| {
            let options = json!({
                "rate": rate, "channels": 1, "seconds": seconds, "crop": crop, "dtype": "float32", "has_default": false,
            });
            field(json!({ "audio": options }), None)
        };
        drivers([sound(None, None, "start"), sound(Some(8000), Some(0.02), "random")])
    });
    Medium::Audio.describe(Ends::of(input));
    Medium::Video.describe(Ends::of(input));
    decode(&DRIVERS, input);
}

/// A photo, and boxes or points on it.
fn annotated(kind: &str, path: Option<&str>) -> Arc<Driver> {
    let geometry = geometry(Some(8), Some("random_resized"));
    let photo = Field {
        name: "photo".into(),
        extensions: vec!["jpg".into()],
        ..picture(geometry.clone(), "RGB", false)
    };
    let mut options = json!({"relative": false, "name": "x", "framing": {"geometry": geometry, "sizes": []}});
    match kind {
        "boxes" => {
            options["format"] = "xywh".into();
            options["min_size"] = 1.into();
        }
        _ => options["has_visibility"] = true.into(),
    }
    let following = |kind: &str, path| Field {
        draws_like: Some("photo".into()),
        ..field(json!({ kind: options }), path)
    };
    let masks = (kind == "boxes" && path.is_some())
        .then(|| Field { name: "masks".into(), ..following("boxmasks", Some("c.mask")) });
    driver([photo, following(kind, path)].into_iter().chain(masks).collect())
}

pub fn npy(input: &[u8]) {
    static DRIVERS: LazyLock<Vec<Arc<Driver>>> = LazyLock::new(|| {
        let cut = json!({"dtype": "int32", "length": 3, "pad": "0", "truncate": "random"});
        let arrays = drivers([json!({}), cut].map(|options| field(json!({ "array": options }), None)));
        [arrays, vec![annotated("boxes", None), annotated("points", None)]].concat()
    });
    loader_format::npy::first_axis(input);
    decode(&DRIVERS, input);
}

pub fn json(input: &[u8]) {
    static DRIVERS: LazyLock<Vec<Arc<Driver>>> = LazyLock::new(|| {
        let plain = drivers([
            field(json!({"json": null}), None),
            field(json!({"text": null}), Some("b")),
            field(json!({"number": "int64"}), Some("a.0")),
            field(json!({"number": "float16"}), None),
        ]);
        [plain, vec![annotated("boxes", Some("c.bbox")), annotated("points", Some("c.points"))]].concat()
    });
    decode(&DRIVERS, input);
}
