//! The kinds of field, each a [`Codec`] in a file of its own.

mod array;
pub mod audio;
mod bytes;
mod file;
pub mod image;
mod image_tokens;
mod json;
mod npy;
mod number;
mod position;
mod steps;
mod text;
mod tokens;
pub mod video;

use std::sync::Arc;

use loader_core::codec::Codec;
use serde::Deserialize;

macro_rules! register {
    ($($name:ident => $codec:ty,)+) => {
        /// A codec as callers in other languages name it, in the form `{"name": options}`.
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum NamedCodec {
            $($name(Box<$codec>),)+
        }

        impl NamedCodec {
            pub fn into_codec(self) -> Arc<dyn Codec> {
                match self {
                    $(Self::$name(codec) => Arc::new(*codec),)+
                }
            }
        }
    };
}

register! {
    Array => array::Array,
    Audio => audio::Audio,
    Boundaries => tokens::Boundaries,
    Boxes => image::annotations::Boxes,
    BoxIndex => image::annotations::BoxIndex,
    BoxLabels => image::annotations::BoxLabels,
    BoxMasks => image::instances::BoxMasks,
    Bytes => bytes::Bytes,
    File => file::File,
    FrameTimes => video::FrameTimes,
    Image => image::Image,
    ImageGrids => image_tokens::ImageGrids,
    Images => image::several::Images,
    Json => json::Json,
    Labels => tokens::Labels,
    Matrix => image::annotations::Matrix,
    MultimodalPositions => image_tokens::MultimodalPositions,
    Number => number::Number,
    Patches => image::patches::Patches,
    Points => image::annotations::Points,
    Position => position::Position,
    Positions => tokens::Positions,
    SoundFrames => audio::SoundFrames,
    Steps => steps::Steps,
    Text => text::Text,
    Tokens => tokens::Tokens,
    TokenTypes => image_tokens::TokenTypes,
    Video => video::Video,
    VideoOpener => video::VideoOpener,
}
