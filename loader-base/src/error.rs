//! The one error type. A message says what happened, where, and what to do next.

use std::any::Any;
use std::cell::Cell;
use std::fmt::{self, Display};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An argument is wrong.
    Usage,
    /// One sample is bad, and may be skipped.
    Sample,
    /// Code that the caller gave has rejected one sample, which is therefore always skipped.
    Rejected,
    /// A shard, index or manifest is bad.
    Data,
    NotFound,
    Denied,
    Exists,
    /// The storage failed in some other way.
    Storage,
    Interrupted,
    /// Code that the caller gave has failed. The error's source is what that code raised.
    Callback,
    /// A bug in Shardline.
    Internal,
}

/// An error is one pointer, so it is cheap to return, and to give to every row that it affects.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: Kind,
    /// The file, sample or field that the error is about, from the outside in.
    places: Vec<String>,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.to_string()) == (other.kind(), other.to_string())
    }
}

impl Error {
    #[cold]
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self(Arc::new(Details { kind, places: Vec::new(), message: message.to_string(), source: None }))
    }

    /// Keeps the error that caused this one, for callers that want more than the message.
    #[must_use]
    pub fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    /// Describes a failed attempt to `verb` something at `place`.
    pub fn io(verb: &str, place: impl Display, cause: io::Error) -> Self {
        // Readers and writers over stores carry our errors inside `io::Error`.
        if let Some(ours) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let (kind, advice) = match cause.kind() {
            io::ErrorKind::NotFound => (Kind::NotFound, "; check the path"),
            io::ErrorKind::PermissionDenied => (Kind::Denied, "; check its permissions"),
            io::ErrorKind::StorageFull => (Kind::Storage, "; free some space and try again"),
            _ => (Kind::Storage, ""),
        };
        Self::new(kind, format!("cannot {verb} {place}: {cause}{advice}")).caused_by(cause)
    }

    pub fn interrupted() -> Self {
        Self::new(Kind::Interrupted, "interrupted")
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// Returns where the error happened, without its message.
    pub fn place(&self) -> String {
        crate::text::printable(&self.0.places.join(": ")).into_owned()
    }

    /// Lets a front end word the message for its own users. The places stay as they are.
    #[must_use]
    pub fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        let message = reword(&self.0.message);
        Arc::make_mut(&mut self.0).message = message;
        self
    }

    /// Says where the error happened.
    #[must_use]
    #[cold]
    pub fn at(mut self, place: impl Display) -> Self {
        Arc::make_mut(&mut self.0).places.insert(0, place.to_string());
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.places.iter().try_for_each(|place| write!(f, "{}: ", crate::text::printable(place)))?;
        f.write_str(&crate::text::printable(&self.0.message))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Makes an [`Error`] of the named kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::Kind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    }};
}

thread_local!(static LAST_PANIC: Cell<Option<(String, u32)>> = const { Cell::new(None) });

/// Makes each panic note its file and line for its error, and print nothing.
pub fn silence_panics() {
    std::panic::set_hook(Box::new(|panic| {
        LAST_PANIC.set(panic.location().map(|place| (place.file().to_owned(), place.line())));
    }));
}

/// Runs `work`. If it panics, returns the error and whether the panic is known to be in our own code.
fn caught<T>(work: impl FnOnce() -> T) -> Result<T, (Error, bool)> {
    const OUR_FOLDERS: [&str; 2] = ["loader-", "shardtool/"];
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let place = LAST_PANIC.take();
        let is_ours =
            place.as_ref().is_some_and(|(file, _)| OUR_FOLDERS.iter().any(|it| file.starts_with(it)));
        let place = place.map(|(file, line)| format!(" at {file}:{line}")).unwrap_or_default();
        (error!(Internal, "internal error{place} ({}); please report it", panic_message(&*panic)), is_ours)
    })
}

/// Runs `work`, turning a panic into an error so that nobody waits for ever on its result.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    caught(work).map_err(|(error, _)| error)?
}

/// Calls another crate's decoder. One that panics on a hostile file has only met a bad sample, whereas a
/// panic of our own code stays an internal error.
pub fn foreign<T>(call: impl FnOnce() -> T) -> Result<T> {
    let damaged = || error!(Sample, "it is damaged, and its decoder gave up");
    caught(call).map_err(|(error, is_ours)| if is_ours { error } else { damaged() })
}

/// Runs the reader of a whole file under the same protection as [`foreign`].
pub fn foreign_reader<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    let damaged = || error!(Data, "it is damaged, and its reader gave up");
    caught(read).map_err(|(error, is_ours)| if is_ours { error } else { damaged() })?
}

fn panic_message(panic: &dyn Any) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
