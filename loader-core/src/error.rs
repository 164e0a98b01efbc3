//! The one error type. A message says what happened, where, and what to do next.

use std::any::Any;
use std::fmt::{self, Display};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An argument is wrong.
    Usage,
    /// One sample is bad, and may be skipped.
    Sample,
    /// A shard, index or manifest is bad.
    Data,
    NotFound,
    Denied,
    Exists,
    /// The storage failed in some other way.
    Storage,
    Interrupted,
    /// A fault of ours.
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: Kind,
    message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// A failed attempt to `verb` something at `place`.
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
        Self::new(kind, format!("cannot {verb} {place}: {cause}{advice}"))
    }

    pub fn interrupted() -> Self {
        Self::new(Kind::Interrupted, "interrupted")
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Says where the error happened.
    #[must_use]
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::printable(&self.message))
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Makes an [`Error`] of the named kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::Kind::$kind, format!($($message)+))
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

/// Runs `work`, turning a panic into an error so that nobody waits for ever on its result.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        Err(error!(Internal, "internal error ({}); please report it", panic_message(&*panic)))
    })
}

/// Calls another crate's decoder. One that panics on a hostile file has only met a bad sample, whereas a
/// panic of our own code stays an internal error.
pub fn foreign<T>(call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| error!(Sample, "it is damaged, and its decoder gave up"))
}

fn panic_message(panic: &dyn Any) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
