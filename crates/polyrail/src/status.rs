//! How an operation ended.

use std::fmt;

use polyrail_link::Error;

/// The buffer and the status of a non-blocking operation, or why it failed.
pub type Completion<B> = Result<(B, Status), Failure<B>>;

/// What an operation moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that the message came from. For a send, and where there is no message, it is the caller's own.
    pub source: usize,
    /// The message's tag.
    pub tag: u64,
    /// The number of bytes.
    pub len: usize,
}

impl Status {
    /// The number of elements of type `T`.
    pub fn count<T>(&self) -> usize {
        self.len.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

/// An error, with the buffer of the operation that failed. `?` turns it into a plain [`Error`].
pub struct Failure<B> {
    pub(crate) error: Error,
    pub(crate) buffer: Option<B>,
}

impl<B> Failure<B> {
    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer: Some(buffer) }
    }

    /// Why the operation failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer. It is kept aside for good in the rare case that a rail cannot prove that it has let go of it.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<B> std::error::Error for Failure<B> {}
