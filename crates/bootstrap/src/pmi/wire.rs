//! The PMI-1 wire format, for both ends: lines of `name=value` fields, one of them `cmd`.

#![forbid(unsafe_code)]

use std::fmt;
use std::str::FromStr;

use polyrail_link::{Error, Result};

/// The longest line that is accepted, in bytes.
pub const MAX_LINE: usize = 8192;

/// How the name of the job's store starts under `polyrail run`, which also takes [`PEER_FAILED`].
pub const POLYRAIL_STORE_PREFIX: &str = "polyrail_";
/// A request without a reply, whose field `rank` names the first peer that the sender has seen fail.
pub const PEER_FAILED: &str = "polyrail_peer_failed";

/// One request or reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(String);

impl Message {
    /// The `cmd` field, or nothing if there is none.
    pub fn command(&self) -> &str {
        self.get("cmd").unwrap_or_default()
    }

    /// The first field of that name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    /// A field that must be there, and be a `T`.
    pub fn parse<T: FromStr>(&self, name: &str) -> Result<T> {
        let value = self.get(name).and_then(|text| text.parse().ok());
        value.ok_or_else(|| Error::bootstrap(format!("the PMI message {self} has no valid {name}")))
    }

    /// Whether a reply reports success. Some servers leave `rc` out when it does.
    pub fn is_success(&self) -> bool {
        self.get("rc").is_none_or(|code| code == "0")
    }
}

/// Quoted and shortened, for error messages, and without the value, which may hold the job's secret.
impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let public = self.0.split("value=").next().unwrap_or_default().trim();
        write!(f, "\"{:.200}\"", public.escape_debug().to_string())
    }
}

/// Cuts a stream of bytes into messages.
#[derive(Debug, Default)]
pub struct Decoder(Vec<u8>);

impl Decoder {
    /// Adds bytes that arrived. Take all messages before adding more, and memory stays bounded.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next whole message, if one has arrived.
    ///
    /// # Errors
    ///
    /// If a line is longer than [`MAX_LINE`]. The stream is of no use after that.
    pub fn take(&mut self) -> Result<Option<Message>> {
        match self.0.iter().take(MAX_LINE + 1).position(|&byte| byte == b'\n') {
            Some(end) => {
                let message = Message(String::from_utf8_lossy(&self.0[..end]).into_owned());
                self.0.drain(..=end);
                Ok(Some(message))
            }
            None if self.0.len() > MAX_LINE => Err(Error::bootstrap(format!("a PMI line exceeds {MAX_LINE} bytes"))),
            None => Ok(None),
        }
    }
}
