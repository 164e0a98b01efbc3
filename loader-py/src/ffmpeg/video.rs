//! The package's open videos and decoders, and the frames that they give.

use loader_base::Result;
use loader_format::ffmpeg::{
    FfmpegVideo, Packet, PacketDecoders, Picture, PictureOptions, Plane, TakePicture,
};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Held;
use crate::buffer::bytes_of;
use crate::callback::{Failure, KeptThread, attach, in_python};
use crate::settings::from_plain_values;

/// The memory of a frame, which Python lends. It is only `None` while it is being dropped.
struct Lent(Option<PyBuffer<u8>>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().and_then(|buffer| bytes_of(buffer).ok()).unwrap_or_default()
    }
}

impl Drop for Lent {
    /// Giving the memory back takes the GIL, so it is leaked once Python has begun to exit.
    fn drop(&mut self) {
        attach(|_| drop(self.0.take()));
        std::mem::forget(self.0.take());
    }
}

/// Converts the `Picture` of the package's `_ffmpeg/pictures.py`.
fn picture_of(object: &Bound<'_, PyAny>) -> PyResult<Picture> {
    let (width, height, planes, colour): (_, _, Vec<(PyBuffer<u8>, usize)>, Bound<'_, PyAny>) =
        object.extract()?;
    let plane = |(buffer, stride)| Plane { bytes: Box::new(Lent(Some(buffer))), stride };
    Ok(Picture {
        width,
        height,
        planes: planes.into_iter().map(plane).collect(),
        colour: from_plain_values(&colour)?,
    })
}

/// Hands `take` each time and picture that a generator yields. The GIL is not held while `take` runs.
fn for_each_picture<T: for<'py> FromPyObjectOwned<'py>>(
    generator: &Held,
    take: TakePicture<'_, T>,
) -> Result<()> {
    let convert = |item: Bound<'_, PyAny>| {
        Ok((item.get_item(0)?.extract().map_err(Into::into)?, picture_of(&item.get_item(1)?)?))
    };
    while let Some((time, picture)) = generator.next(convert)? {
        take(time, picture)?;
    }
    Ok(())
}

pub struct Video {
    pub object: Held,
    pub seconds: f64,
    pub origin: f64,
}

impl FfmpegVideo for Video {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn origin(&self) -> f64 {
        self.origin
    }

    fn frame_times(&mut self) -> Result<Vec<f64>> {
        self.object.with(|video| video.call_method0("frame_times")?.extract())
    }

    fn read(&mut self, times: &[f64], options: PictureOptions, take: TakePicture<'_, f64>) -> Result<()> {
        let arguments = (times, options.allows_hdr, options.planes_from);
        for_each_picture(&self.object.derived(|video| video.call_method1("read", arguments))?, take)
    }
}

pub struct Decoders {
    object: Held,
    _thread: KeptThread,
}

impl Decoders {
    pub fn new() -> Result<Self> {
        let (_thread, failure) = (KeptThread::default(), Failure::default());
        let object = in_python(&failure, |py| {
            Ok(Held::new(py.import(super::MODULE)?.call_method0("PacketDecoders")?, &failure))
        })?;
        Ok(Self { object, _thread })
    }
}

impl PacketDecoders for Decoders {
    fn decode(
        &mut self,
        setup: &str,
        bytes: &[u8],
        packets: &[Packet],
        options: PictureOptions,
        take: TakePicture<'_, i64>,
    ) -> Result<()> {
        let generator = self.object.derived(|decoders| {
            let bytes = PyBytes::new(decoders.py(), bytes);
            decoders.call_method1("decode", (setup, bytes, packets, options.allows_hdr, options.planes_from))
        });
        for_each_picture(&generator?, take)
    }
}
