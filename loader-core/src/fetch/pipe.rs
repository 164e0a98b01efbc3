//! The output of a shell command.

use std::io::{self, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use loader_base::{Error, Result, error, interrupt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

pub struct Pipe {
    child: Child,
    output: ChildStdout,
    ended: bool,
}

pub fn run(command: &str) -> Result<BufReader<Pipe>> {
    // The command gets a process group of its own, so that we can end its whole pipeline and nothing else.
    let spawned = Command::new("sh")
        .arg("-c")
        .arg(command)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn();
    let mut child =
        spawned.map_err(|cause| Error::io("run", crate::dataset::stream::shown_command(command), cause))?;
    let output = child.stdout.take().expect("its output is piped");
    Ok(BufReader::with_capacity(256 << 10, Pipe { child, output, ended: false }))
}

impl Read for Pipe {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let slice = Timespec { tv_sec: 0, tv_nsec: interrupt::SLICE.subsec_nanos().into() };
        while matches!(
            poll(&mut [PollFd::new(&self.output, PollFlags::IN)], Some(&slice)),
            Ok(0) | Err(rustix::io::Errno::INTR)
        ) {
            interrupt::check()?;
        }
        let count = self.output.read(out)?;
        while count == 0 && !out.is_empty() && !self.ended {
            let Some(status) = self.child.try_wait()? else {
                interrupt::sleep(std::time::Duration::from_millis(1))?;
                continue;
            };
            self.ended = true;
            if !status.success() {
                return Err(
                    error!(Storage, "the command failed ({status}); run it in a shell to see why").into()
                );
            }
        }
        Ok(count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if !self.ended {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
