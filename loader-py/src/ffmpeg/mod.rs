//! Gives the core FFmpeg, through PyAV and the package's `_ffmpeg` module.

mod video;

use std::ops::Range;

use loader_base::Result;
use loader_format::ffmpeg::{Cut, DescribedVideo, Ffmpeg, FfmpegSound, FfmpegVideo, PacketDecoders};
use loader_format::measure::Measures;
use loader_format::recording::Input;
use loader_format::seek::{Point, Stream};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::callback::{Failure, InputFile, attach, in_python};

const MODULE: &str = "shardline._ffmpeg.for_core";

pub struct PyAv;

/// An object of the package that has a method `close`, and may read an input of the core.
struct Held {
    /// It is only `None` while it is being dropped.
    object: Option<Py<PyAny>>,
    failure: Failure,
}

impl Held {
    fn new(object: Bound<'_, PyAny>, failure: &Failure) -> Self {
        Self { object: Some(object.unbind()), failure: failure.clone() }
    }

    fn with<T>(&self, work: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        in_python(&self.failure, |py| work(self.object.as_ref().expect("it is not being dropped").bind(py)))
    }

    /// Holds the object that `make` gets from this one.
    fn derived(
        &self,
        make: impl for<'py> FnOnce(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
    ) -> Result<Self> {
        self.with(|object| Ok(Self::new(make(object)?, &self.failure)))
    }

    /// Returns the next item, if the object is a generator that has one.
    fn next<T>(&self, convert: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>) -> Result<Option<T>> {
        self.with(|generator| generator.try_iter()?.next().map(|item| convert(item?)).transpose())
    }
}

impl Drop for Held {
    /// Closes the object now. A decoder would otherwise stay in memory until Python's next garbage collection.
    fn drop(&mut self) {
        let object = self.object.take();
        attach(|py| object.map(|object| object.call_method0(py, "close").map(drop).ok()));
    }
}

/// What `describe_video` says of a video's packets: their setup, the ticks of a second, the origin, and each point.
type Packets = (String, f64, f64, Vec<(u64, u64, i64, bool, bool)>);

/// Calls a function of the module with an input, and hands `take` what it returns.
fn call<T>(
    function: &str,
    input: Box<dyn Input>,
    take: impl FnOnce(Bound<'_, PyAny>, &Failure) -> PyResult<T>,
) -> Result<T> {
    let failure = Failure::default();
    let file = InputFile::new(input, &failure);
    in_python(&failure, |py| take(py.import(MODULE)?.call_method1(function, (file,))?, &failure))
}

impl Ffmpeg for PyAv {
    fn is_available(&self) -> bool {
        let is_found =
            |py: Python<'_>| py.import("shardline._ffmpeg")?.call_method0("is_available")?.is_truthy();
        attach(|py| is_found(py).unwrap_or(false)).unwrap_or(false)
    }

    fn open_sound(&self, input: Box<dyn Input>) -> Result<Option<Box<dyn FfmpegSound>>> {
        call("open_sound", input, |sound, failure| {
            if sound.is_none() {
                return Ok(None);
            }
            Ok(Some(Box::new(Sound {
                rate: sound.getattr("rate")?.extract()?,
                description: (sound.getattr("codec")?.extract()?, sound.getattr("channels")?.extract()?),
                object: Held::new(sound, failure),
            }) as _))
        })
    }

    fn describe_video(&self, input: Box<dyn Input>) -> Result<Option<DescribedVideo>> {
        let found: Option<(f64, i64, i64, Option<Packets>)> =
            call("describe_video", input, |found, _| found.extract())?;
        let Some((seconds, width, height, packets)) = found else { return Ok(None) };
        let packets = packets.map(|(setup, ticks_per_second, origin, points)| {
            let point =
                |(offset, size, time, is_key, is_shown)| Point { offset, size, time, is_key, is_shown };
            let stream = Stream { setup: setup.into(), ticks_per_second, seconds, origin, lead_in: 0.0 };
            (stream, points.into_iter().map(point).collect())
        });
        let measures = Measures {
            seconds: Some(seconds),
            width: Some(width),
            height: Some(height),
            ..Measures::default()
        };
        Ok(Some(DescribedVideo { measures, packets }))
    }

    fn check_video(&self, input: Box<dyn Input>) -> Result<bool> {
        call("check_video", input, |has_video, _| has_video.extract())
    }

    fn open_video(&self, input: Box<dyn Input>) -> Result<Box<dyn FfmpegVideo>> {
        call("open_video", input, |video, failure| {
            let (seconds, origin) =
                (video.getattr("duration")?.extract()?, video.getattr("origin")?.extract()?);
            Ok(Box::new(video::Video { object: Held::new(video, failure), seconds, origin }) as _)
        })
    }

    fn packet_decoders(&self) -> Result<Box<dyn PacketDecoders>> {
        Ok(Box::new(video::Decoders::new()?))
    }

    fn cut_video(
        &self,
        input: Box<dyn Input>,
        stretches: &[(f64, u64)],
        fps: f64,
        take: &mut dyn FnMut(Cut) -> Result<()>,
    ) -> Result<()> {
        let failure = Failure::default();
        let arguments = (InputFile::new(input, &failure), stretches, fps);
        let cuts = in_python(&failure, |py| {
            Ok(Held::new(py.import(MODULE)?.call_method1("cut_video", arguments)?, &failure))
        })?;
        let convert = |item: Bound<'_, PyAny>| {
            let (bytes, shared): (PyBackedBytes, Vec<(u64, u64, u64)>) = item.extract()?;
            let shared = shared.into_iter().map(|(start, size, source)| (start..start + size, source));
            Ok(Cut { bytes: bytes.to_vec(), shared: shared.collect() })
        };
        while let Some(cut) = cuts.next(convert)? {
            take(cut)?;
        }
        Ok(())
    }

    fn join_images(&self, images: &[Vec<u8>], fps: f64) -> Result<Vec<u8>> {
        in_python(&Failure::default(), |py| {
            let images: Vec<_> = images.iter().map(|image| PyBytes::new(py, image)).collect();
            Ok(py
                .import(MODULE)?
                .call_method1("join_images", (images, fps))?
                .extract::<PyBackedBytes>()?
                .to_vec())
        })
    }
}

struct Sound {
    object: Held,
    rate: u32,
    description: (String, usize),
}

impl FfmpegSound for Sound {
    fn rate(&self) -> u32 {
        self.rate
    }

    fn describe(&self) -> (String, usize) {
        self.description.clone()
    }

    fn frames(&mut self) -> Result<u64> {
        self.object.with(|sound| sound.call_method0("count_frames")?.extract())
    }

    fn read(&mut self, wanted: Range<u64>, mixes_down: bool) -> Result<Vec<Vec<f32>>> {
        self.object.with(|sound| {
            let planes = sound.call_method1("read", (wanted.start, wanted.end, mixes_down))?;
            planes.try_iter()?.map(|plane| PyBuffer::<f32>::get(&plane?)?.to_vec(sound.py())).collect()
        })
    }
}
