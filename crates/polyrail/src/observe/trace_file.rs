//! A JSON array that several processes extend, and that is whole after each write.
//!
//! Each element has a line that starts with its comma, and the closing bracket has the last line.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const END: &[u8] = b"]\n";
/// No element is longer.
pub(super) const MAX_LINE: usize = 16 << 10;

pub(super) struct TraceFile(File);

impl TraceFile {
    /// Replaces the file with an array of `first`.
    pub(super) fn create(path: &str, first: &[u8]) -> io::Result<()> {
        std::fs::write(path, [b"[", first, b"\n", END].concat())
    }

    /// Opens the file that was created with `first`.
    pub(super) fn open(path: &str, first: &[u8]) -> io::Result<Self> {
        let (file, mut found) = (File::options().read(true).write(true).open(path)?, vec![0; first.len()]);
        if file.read_exact_at(&mut found, 1).is_err() || found != first {
            return Err(io::Error::other("it is not the regular file that rank 0 has just made"));
        }
        Ok(Self(file))
    }

    /// Adds lines of elements.
    pub(super) fn append(&self, lines: &[u8]) -> io::Result<()> {
        self.0.lock()?;
        let written = self.end_of_elements().and_then(|at| {
            self.0.write_all_at(&[lines, END].concat(), at).inspect_err(|_| {
                // The disk may be full, but the bracket's old place is still there.
                let _ = self.0.set_len(at + END.len() as u64).and_then(|()| self.0.write_all_at(END, at));
            })
        });
        self.0.unlock().and(written)
    }

    /// Where the bracket is, or would be had a writer not been killed. Half a line is cut off.
    fn end_of_elements(&self) -> io::Result<u64> {
        let len = self.0.metadata()?.len();
        let start = len.saturating_sub(MAX_LINE as u64);
        let mut tail = vec![0; (len - start) as usize];
        self.0.read_exact_at(&mut tail, start)?;
        if tail.ends_with(END) {
            return Ok(len - END.len() as u64);
        }
        let newline = tail.iter().rposition(|&byte| byte == b'\n').ok_or(io::ErrorKind::InvalidData)?;
        let end = start + newline as u64 + 1;
        self.0.set_len(end).map(|()| end)
    }
}
