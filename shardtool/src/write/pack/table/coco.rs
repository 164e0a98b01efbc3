//! COCO's annotation files, as a table with a row for each image.
//!
//! A row is the image's own record, its `annotations`, and in their order the `labels` (the names of
//! their categories) and `captions` that they have.

use foldhash::HashMap;
use loader_base::text::count;
use loader_base::{Result, ensure, error};
use loader_format::json;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Syntax, Table, columns};

pub(crate) const LABELS: &str = "labels";
pub(crate) const CAPTIONS: &str = "captions";

#[derive(Deserialize)]
struct Coco<'a> {
    images: Vec<Map<String, Value>>,
    /// The annotations are parsed one at a time, because their polygons take twenty times the memory once parsed.
    #[serde(borrow, default)]
    annotations: Vec<&'a RawValue>,
    #[serde(default)]
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Category {
    id: Value,
    name: Option<String>,
}

impl Category {
    /// Returns the category's name, and refuses a blank one. That would give no label, and shift the labels of the
    /// annotations after it.
    fn name(&self) -> Result<&str> {
        let name = self.name.as_deref().filter(|name| !name.trim().is_empty());
        name.ok_or_else(|| error!(Data, "category {} has no name; give it one", self.id))
    }
}

#[derive(Default)]
struct Annotations {
    records: Vec<Value>,
    labels: Vec<Value>,
    captions: Vec<Value>,
}

/// Returns `None` if the text is not COCO annotations.
pub fn read(text: &str) -> Option<Result<Table>> {
    let coco: Coco<'_> = serde_json::from_str(text).ok()?;
    let has_ids = !coco.images.is_empty() && coco.images.iter().all(|image| image.contains_key("id"));
    has_ids.then(|| to_table(coco))
}

fn to_table(mut coco: Coco<'_>) -> Result<Table> {
    let by_image = group_by_image(&coco)?;
    let has_own_labels =
        coco.images.iter().any(|image| image.keys().any(|name| columns::is_for_labels(name)));
    let has_labels =
        by_image.iter().any(|it| !it.labels.is_empty()) || (has_own_labels && !coco.categories.is_empty());
    let has_captions = by_image.iter().any(|it| !it.captions.is_empty());

    let mut table = Table::new(Syntax::Coco);
    for ((number, mut image), annotations) in (1..).zip(coco.images).zip(by_image) {
        image.insert("annotations".into(), annotations.records.into());
        if has_labels {
            image.insert(LABELS.into(), annotations.labels.into());
        }
        if has_captions {
            image.insert(CAPTIONS.into(), annotations.captions.into());
        }
        table.push_object(number, image);
    }
    coco.categories.sort_by_key(|category| category.id.as_i64());
    let names = coco.categories.iter().map(|category| category.name().map(String::from));
    table.classes.push((LABELS.into(), names.collect::<Result<_>>()?));
    Ok(table)
}

/// Returns the annotations of each image, in the order of the images.
fn group_by_image(coco: &Coco<'_>) -> Result<Vec<Annotations>> {
    let mut images = HashMap::default();
    for (position, image) in coco.images.iter().enumerate() {
        let id = json::as_text(&image["id"]);
        ensure!(!images.contains_key(&id), Data, "two images have the id {id}; give each its own");
        images.insert(id, position);
    }
    let categories: HashMap<_, _> = coco.categories.iter().map(|it| (json::as_text(&it.id), it)).collect();

    let mut by_image: Vec<Annotations> = coco.images.iter().map(|_| Annotations::default()).collect();
    let mut orphans = 0;
    for (number, text) in (1..).zip(&coco.annotations) {
        let annotation: Value = serde_json::from_str(text.get())
            .map_err(|cause| error!(Data, "annotation {number} cannot be read ({cause})"))?;
        let Some(&position) = images.get(&json::as_text(&annotation["image_id"])) else {
            orphans += 1;
            continue;
        };
        let own = &mut by_image[position];
        if let Some(id) = annotation.get("category_id").map(json::as_text) {
            let category = categories.get(&id).ok_or_else(|| {
                error!(
                    Data,
                    "annotation {number} has category_id {id}, which categories does not list; add it there"
                )
            })?;
            own.labels.push(category.name()?.into());
        }
        own.captions.extend(annotation.get("caption").cloned());
        own.records.push(json::verbatim(json::to_string(&annotation)));
    }
    if orphans > 0 {
        log::warn!("left out {} whose image_id is not among the images", count(orphans, "annotation"));
    }
    Ok(by_image)
}
