//! Encodes videos again with the `ffmpeg` program, so that they are cheaper to decode.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use loader_base::{Error, Result, ensure, error, interrupt, text};
use serde::{Deserialize, Serialize};

use super::formats::spool::Spool;

const PROGRAM: &str = "ffmpeg";
/// FFmpeg also knows playlists, which would make it open other files.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,asf";
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Transcode {
    /// The most pixels on the shorter side.
    pub size: Option<u32>,
    pub keyframe_interval: u32,
    /// The constant rate factor of x264.
    pub quality: u8,
}

/// Refuses a machine that cannot transcode.
pub(crate) fn check_program() -> Result<()> {
    let listed = Command::new(PROGRAM).args(["-hide_banner", "-encoders"]).stdin(Stdio::null()).output();
    ensure!(
        listed.is_ok_and(|it| memchr::memmem::find(&it.stdout, b"libx264").is_some()),
        Usage,
        "transcoding needs the program {PROGRAM} with libx264 on the PATH; install FFmpeg 5.1 or later"
    );
    Ok(())
}

impl Transcode {
    pub const KEYFRAME_INTERVAL: u32 = 16;
    pub const QUALITY: u8 = 21;

    /// Returns the filters that make pixels square and sides even, and shrink a frame that is over the size.
    fn filters(self) -> String {
        let factor = self.size.map_or("1".into(), |size| format!("min(1,{size}/min(iw*sar,ih))"));
        let side = |length: &str| format!("'max(2,2*round({length}*{factor}/2))'");
        format!("scale={}:{}:flags=bicubic,setsar=1,format=yuv420p", side("iw*sar"), side("ih"))
    }

    fn attempt(self, video: &File, seconds: Option<f64>, sound_codec: &str, scratch: &Spool) -> Result<File> {
        let (mut out, mut messages) = (scratch.another_file()?, scratch.another_file()?);
        let failed = |cause| Error::io("run", PROGRAM, cause);
        let mut command = Command::new(PROGRAM);
        // Files with no names leave nothing behind, whatever ends the pack. One thread makes the bytes repeatable.
        command.args(["-nostdin", "-y", "-v", "error", "-xerror", "-threads", "1", "-filter_threads", "1"]);
        command.args(["-protocol_whitelist", "file", "-format_whitelist", FORMATS, "-i", "file:/dev/stdin"]);
        command.args(seconds.iter().flat_map(|seconds| ["-t".into(), seconds.to_string()]));
        command.args(["-map", "0:V:0?", "-map", "0:a?", "-vf", &self.filters(), "-c:a", sound_codec]);
        // Every frame is kept, at its own time.
        command.args(["-fps_mode", "passthrough", "-enc_time_base:v", "1:90000"]);
        command.args(["-c:v", "libx264", "-preset", "faster", "-tune", "fastdecode", "-threads", "1"]);
        command.args(["-g", &self.keyframe_interval.to_string(), "-crf", &self.quality.to_string()]);
        command.args(["-strict", "experimental", "-fflags", "+bitexact", "-f", "mp4", "file:/dev/stdout"]);
        let mut input = video.try_clone().map_err(failed)?;
        input.rewind().map_err(failed)?;
        command
            .stdin(input)
            .stdout(out.try_clone().map_err(failed)?)
            .stderr(messages.try_clone().map_err(failed)?);

        let mut child = command.spawn().map_err(failed)?;
        let status = loop {
            if let Some(status) = child.try_wait().map_err(failed)? {
                break status;
            }
            interrupt::sleep(POLL).inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))?;
        };
        let mut said = Vec::new();
        out.rewind()
            .and_then(|()| messages.rewind())
            .and_then(|()| messages.read_to_end(&mut said))
            .map_err(failed)?;
        // FFmpeg reports some damage, such as a file that is cut short, and still ends well.
        if status.success() && said.is_empty() {
            return Ok(out);
        }
        let said = String::from_utf8_lossy(&said);
        let first = text::printable(said.lines().next().unwrap_or_default());
        // A full disk or a signal is no fault of this video, so it must not be skipped for it.
        let is_own_fault = status.code().is_some_and(|code| code != 255) && !said.contains("No space left");
        ensure!(is_own_fault, Usage, "{PROGRAM} was stopped ({status}) {first}");
        Err(error!(Data, "{PROGRAM} cannot transcode it ({first})"))
    }

    /// Returns an MP4 of a video, or of its first `seconds`. Its sound is copied, or becomes FLAC if MP4 cannot hold it.
    pub(crate) fn run(self, video: &File, seconds: Option<f64>, scratch: &Spool) -> Result<File> {
        match self.attempt(video, seconds, "copy", scratch) {
            Err(fault) if fault.to_string().contains("Could not find tag for codec") => {
                self.attempt(video, seconds, "flac", scratch)
            }
            outcome => outcome,
        }
    }
}
