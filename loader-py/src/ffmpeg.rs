//! Gives the core FFmpeg, through PyAV and the package's `_ffmpeg` module.
//!
//! This is the one place where the core's threads take the GIL. FFmpeg itself runs without it.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use loader_base::sync::Mutex;
use loader_base::{Error, Result, error, interrupt};
use loader_format::ffmpeg::{Ffmpeg, FfmpegSound};
use loader_format::measure::Measures;
use loader_format::recording::Input;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

const MODULE: &str = "shardline._ffmpeg.for_core";

pub struct PyAv;

/// Holds why an input could not be read. FFmpeg would take that for damage, or for the end.
type Failure = Arc<OnceLock<Error>>;

/// An input of the core as a file object. After a failure it seems to have ended.
#[pyclass(frozen, module = "shardline._native")]
struct InputFile {
    input: Mutex<Box<dyn Input>>,
    failure: Failure,
}

#[pymethods]
impl InputFile {
    fn read(&self, py: Python<'_>, size: u64) -> Vec<u8> {
        py.detach(|| {
            let mut bytes = Vec::new();
            let read = interrupt::check().and_then(|()| {
                let outcome = self.input.lock().by_ref().take(size).read_to_end(&mut bytes);
                outcome.map_err(|cause| Error::io("read", "it", cause))
            });
            if let Err(error) = read {
                self.failure.get_or_init(|| error);
            }
            bytes
        })
    }

    /// Returns -1 for a place before the start, which FFmpeg takes as an error.
    #[pyo3(signature = (offset, whence = 0))]
    fn seek(&self, offset: i64, whence: u8) -> i64 {
        let to = match whence {
            0 => u64::try_from(offset).ok().map(SeekFrom::Start),
            1 => Some(SeekFrom::Current(offset)),
            _ => Some(SeekFrom::End(offset)),
        };
        to.and_then(|to| self.input.lock().seek(to).ok()).map_or(-1, |position| position as i64)
    }

    fn tell(&self) -> i64 {
        self.seek(0, 1)
    }
}

/// Runs Python code that reads an input, and turns its exception into an error of the core.
fn in_python<T>(failure: &Failure, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let outcome = Python::try_attach(|py| {
        work(py).map_err(|raised| {
            let bad_sample = py.import("shardline._errors").and_then(|it| it.getattr("BadSampleError"));
            match bad_sample.is_ok_and(|kind| raised.is_instance(py, &kind)) {
                true => error!(Sample, "{}", raised.value(py)),
                false if raised.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                    error!(Internal, "internal error in calling FFmpeg ({raised}); please report it")
                }
                false => Error::interrupted(),
            }
        })
    });
    failure.get().cloned().map_or(outcome.unwrap_or_else(|| Err(Error::interrupted())), Err)
}

/// Calls a function of the module with an input, and hands `take` what it returns.
fn call<T>(
    function: &str,
    input: Box<dyn Input>,
    take: impl FnOnce(Bound<'_, PyAny>, &Failure) -> PyResult<T>,
) -> Result<T> {
    let failure = Failure::default();
    let file = InputFile { input: Mutex::new(input), failure: failure.clone() };
    in_python(&failure, |py| take(py.import(MODULE)?.call_method1(function, (file,))?, &failure))
}

impl Ffmpeg for PyAv {
    fn is_available(&self) -> bool {
        let is_found =
            |py: Python<'_>| py.import("importlib.util")?.call_method1("find_spec", ("av",))?.is_truthy();
        Python::try_attach(|py| is_found(py).unwrap_or(false)).unwrap_or(false)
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
        Python::try_attach(|py| object.map(|object| object.call_method0(py, "close").map(drop).ok()));
    }
}
