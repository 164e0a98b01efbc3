//! Gives the core FFmpeg, through PyAV and the package's `_ffmpeg` module.

use std::ops::Range;

use loader_base::Result;
use loader_format::ffmpeg::{Ffmpeg, FfmpegSound};
use loader_format::measure::Measures;
use loader_format::recording::Input;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::callback::{Failure, InputFile, attach, in_python};

const MODULE: &str = "shardline._ffmpeg.for_core";

pub struct PyAv;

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
            |py: Python<'_>| py.import("importlib.util")?.call_method1("find_spec", ("av",))?.is_truthy();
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
                object: Some(sound.unbind()),
                failure: failure.clone(),
            }) as _))
        })
    }

    fn measure_video(&self, input: Box<dyn Input>) -> Result<Option<Measures>> {
        let found: Option<(f64, i64, i64)> = call("measure_video", input, |found, _| found.extract())?;
        Ok(found.map(|(seconds, width, height)| Measures {
            seconds: Some(seconds),
            width: Some(width),
            height: Some(height),
            ..Measures::default()
        }))
    }

    fn check_video(&self, input: Box<dyn Input>) -> Result<bool> {
        call("check_video", input, |has_video, _| has_video.extract())
    }
}

struct Sound {
    /// It is only `None` while the sound is being dropped.
    object: Option<Py<PyAny>>,
    rate: u32,
    description: (String, usize),
    failure: Failure,
}

impl Sound {
    fn object<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.object.as_ref().expect("it is not being dropped").bind(py)
    }
}

impl FfmpegSound for Sound {
    fn rate(&self) -> u32 {
        self.rate
    }

    fn describe(&self) -> (String, usize) {
        self.description.clone()
    }

    fn frames(&mut self) -> Result<u64> {
        in_python(&self.failure, |py| self.object(py).call_method0("count_frames")?.extract())
    }

    fn read(&mut self, wanted: Range<u64>, mixes_down: bool) -> Result<Vec<Vec<f32>>> {
        in_python(&self.failure, |py| {
            let planes = self.object(py).call_method1("read", (wanted.start, wanted.end, mixes_down))?;
            planes.try_iter()?.map(|plane| PyBuffer::<f32>::get(&plane?)?.to_vec(py)).collect()
        })
    }
}

impl Drop for Sound {
    /// Closes the file now. Its decoder would otherwise stay in memory until Python's next garbage collection.
    fn drop(&mut self) {
        let object = self.object.take();
        attach(|py| object.map(|object| object.call_method0(py, "close").map(drop).ok()));
    }
}
