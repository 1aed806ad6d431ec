//! The one error type.

use std::fmt::{self, Display};

/// A result with polyrail's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed: the cause and, where there are any, the operation and the peer.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    operation: Option<String>,
    peer: Option<usize>,
}

/// The cause of an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a bad value, or the ranks disagree on one.
    #[error("{0}")]
    Config(String),
    /// The job could not be started or joined.
    #[error("{0}")]
    Bootstrap(String),
    /// A transport, or the system under it, failed.
    #[error("{0}")]
    Transport(String),
    /// The arguments of a call make no sense.
    #[error("{0}")]
    InvalidInput(String),
    /// There is no such rank.
    #[error("there is no rank {rank} among {size}")]
    BadRank {
        /// The rank asked for.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },
    /// The receive buffer is smaller than the message, which can still be received.
    #[error("the message has {message} bytes, but the buffer holds only {buffer}; it can still be received")]
    BufferTooSmall {
        /// The size of the message in bytes.
        message: usize,
        /// The size of the buffer in bytes.
        buffer: usize,
    },
    /// The message is not a whole number of elements. It can still be received.
    #[error("the message has {message} bytes, no multiple of the {element}-byte element; it can still be received")]
    PartialElement {
        /// The size of the message in bytes.
        message: usize,
        /// The size of one element in bytes.
        element: usize,
    },
    /// The ranks disagree on an operation, a root, a length or a type.
    #[error("{0}")]
    Mismatch(String),
    /// A get, put or atomic was refused, and touched nothing.
    #[error("{0}")]
    Denied(String),
    /// The peer died, panicked or became unreachable.
    #[error("rank {rank} has failed: {cause}")]
    PeerFailed {
        /// The peer's rank in the world.
        rank: usize,
        /// How its failure showed.
        cause: String,
    },
    /// The peer shut down without doing its part.
    #[error("rank {rank} has shut down")]
    PeerLeft {
        /// The peer's rank in the world.
        rank: usize,
    },
    /// The operation was cancelled before it matched.
    #[error("it was cancelled")]
    Cancelled,
    /// The time allowed ran out.
    #[error("it timed out")]
    TimedOut,
    /// The peer's budget has no room now.
    #[error("the peer has no room for it now")]
    Full,
    /// Memory ran out.
    #[error("there is no memory for {bytes} bytes")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
    /// This rank has shut down.
    #[error("polyrail has shut down on this rank, since its Job was ended or dropped")]
    ShutDown,
    /// Shutdown found operations or messages that never matched.
    #[error("{0}")]
    Unmatched(String),
    /// A handle's value is not good, since a task or a transfer that should have written it has failed.
    #[error("its value is poisoned: {0}")]
    Poisoned(String),
    /// The program's own code panicked inside polyrail.
    #[error("{0}")]
    Panicked(String),
}

impl Error {
    /// A [`ErrorKind::Config`] error.
    pub fn config(cause: impl Display) -> Self {
        ErrorKind::Config(cause.to_string()).into()
    }

    /// A [`ErrorKind::Bootstrap`] error.
    pub fn bootstrap(cause: impl Display) -> Self {
        ErrorKind::Bootstrap(cause.to_string()).into()
    }

    /// A [`ErrorKind::Transport`] error.
    pub fn transport(cause: impl Display) -> Self {
        ErrorKind::Transport(cause.to_string()).into()
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn invalid(cause: impl Display) -> Self {
        ErrorKind::InvalidInput(cause.to_string()).into()
    }

    /// Names the operation that failed, in place of any named before.
    #[must_use]
    pub fn during(mut self, operation: impl Display) -> Self {
        self.0.operation = Some(operation.to_string());
        self
    }

    /// Names the peer, by its rank in the world.
    #[must_use]
    pub fn with_peer(mut self, peer: usize) -> Self {
        self.0.peer = Some(peer);
        self
    }

    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The operation that failed.
    pub fn operation(&self) -> Option<&str> {
        self.0.operation.as_deref()
    }

    /// The peer concerned, by its rank in the world.
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }
}

impl From<ErrorKind> for Error {
    #[cold]
    fn from(kind: ErrorKind) -> Self {
        let peer = match kind {
            ErrorKind::PeerFailed { rank, .. } | ErrorKind::PeerLeft { rank } => Some(rank),
            _ => None,
        };
        Self(Box::new(Details { kind, operation: None, peer }))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.operation {
            Some(operation) => write!(f, "{operation}: {}", self.0.kind),
            None => self.0.kind.fmt(f),
        }
    }
}

// `main` and `unwrap` print this form, so it is the sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
