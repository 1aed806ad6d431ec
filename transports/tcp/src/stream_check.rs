//! Checks the reader against a plain model, for tests and for the fuzzer.

use std::io;

use polyrail_link::{Flow, Inbox, Label, Result, Span, Token};

use crate::reader::{Reader, Source, Spares};
use crate::wire::{Header, MAX_CHUNK};

type Record = (Option<Label>, Vec<u8>);

/// Feeds `stream` to a reader, at most as many bytes at a time as `cuts` say in turn, and returns how many records it held.
///
/// # Panics
///
/// If the reader delivers anything but the stream's records up to its first fault, or holds more than one record.
pub fn check_stream(stream: &[u8], cuts: &[u16]) -> usize {
    let mut source = Pieces { rest: stream, cuts: cuts.iter().cycle() };
    let (mut reader, mut spares, mut log) = (Reader::default(), Spares::default(), Log::default());
    while reader.pull(&mut source, &mut spares, 0, &mut log).is_ok() {
        assert!(reader.memory() <= MAX_CHUNK + 1024);
    }
    assert_eq!(reader.abandon().map(|(_, len)| len), log.placed.map(|placed| placed.len()));
    assert!(log.records == records_of(stream), "the reader and the model disagree");
    log.records.len()
}

fn records_of(mut stream: &[u8]) -> Vec<Record> {
    let next = || {
        let header = Header::parse(stream).ok()??;
        let payload = stream.split_off(..header.size() + header.len)?[header.size()..].to_vec();
        stream = &stream[header.tail().min(stream.len())..];
        Some((header.label, payload))
    };
    std::iter::from_fn(next).collect()
}

struct Pieces<'a> {
    rest: &'a [u8],
    cuts: std::iter::Cycle<std::slice::Iter<'a, u16>>,
}

// SAFETY: it writes exactly the bytes that it counts.
unsafe impl Source for Pieces<'_> {
    unsafe fn read(&mut self, direct: Span, buffer: &mut [u8]) -> io::Result<usize> {
        assert!(!buffer.is_empty(), "a socket would take an empty read for the end of the stream");
        let most = self.cuts.next().map_or(usize::MAX, |&cut| usize::from(cut).max(1));
        let count = most.min(direct.len() + buffer.len()).min(self.rest.len());
        let piece =
            self.rest.split_off(..count).filter(|piece| !piece.is_empty()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let (first, second) = piece.split_at(count.min(direct.len()));
        // SAFETY: the caller's promise.
        unsafe { direct.write(first) };
        buffer[..second.len()].copy_from_slice(second);
        Ok(count)
    }
}

/// Places the chunks of even messages.
#[derive(Default)]
struct Log {
    records: Vec<Record>,
    placed: Option<Vec<u8>>,
}

impl Inbox for Log {
    fn frame(&mut self, _: usize, frame: &[u8]) -> Flow {
        self.records.push((None, frame.into()));
        if frame[0] == 0 { Flow::Pause } else { Flow::Continue }
    }

    fn chunk(&mut self, _: usize, label: Label, bytes: &[u8]) -> Flow {
        self.records.push((Some(label), bytes.into()));
        Flow::Continue
    }

    fn place(&mut self, _: usize, label: Label, len: usize) -> Option<Span> {
        assert!(self.placed.is_none());
        label.message.is_multiple_of(2).then(|| Span::of_mut(self.placed.insert(vec![0; len])))
    }

    fn landed(&mut self, label: Label, len: usize, outcome: Result<()>) {
        let placed = self.placed.take().expect("only a placement lands");
        assert_eq!((len, outcome), (placed.len(), Ok(())));
        self.records.push((Some(label), placed));
    }

    fn finished(&mut self, _: Token, _: Result<()>) {
        unreachable!("a reader sends nothing");
    }

    fn lost(&mut self, _: usize, _: &str) {
        unreachable!("a reader returns its errors");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{LINE, MAX_FRAME};

    #[test]
    fn records_survive_any_cuts_and_any_end() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut stream, mut end) = (Vec::new(), 0);
            for _ in 0..12 {
                let len = random.choice([1, 2, 231, 232, 233, 256, 5000, MAX_FRAME - 1, MAX_FRAME]).unwrap();
                let label = Some(Label { message: random.u64(..4), offset: random.u64(..) }).filter(|_| random.bool());
                let header = Header::new(len, label, random.bool().then(|| random.usize(..)));
                stream.extend(&header.encode()[..header.size()]);
                end = stream.len() + len;
                stream.resize(end + header.tail(), 0);
                random.fill(&mut stream[end - len..]);
                assert!(stream.len().is_multiple_of(LINE));
            }
            let cuts: Vec<_> = (0..seed % 5).flat_map(|_| [random.u16(..24), random.u16(..)]).collect();
            assert_eq!(check_stream(&stream, &cuts), 12);
            assert!(check_stream(&stream[..random.usize(..end)], &cuts) < 12);
        }
    }

    #[test]
    fn the_largest_chunk_is_staged_or_placed() {
        for message in [0, 1] {
            let header = Header::new(MAX_CHUNK, Some(Label { message, offset: 0 }), Some(0));
            let stream = [&header.encode()[..header.size()], &vec![7; MAX_CHUNK]].concat();
            assert_eq!(check_stream(&stream, &[]), 1);
        }
    }

    #[test]
    fn a_length_past_the_limits_is_refused_from_its_first_word() {
        for word in [0, MAX_FRAME as u32 + 1, 1 << 31, 1 << 31 | (MAX_CHUNK as u32 + 1), u32::MAX] {
            assert!(Header::parse(&word.to_le_bytes()).is_err(), "{word:#x}");
        }
    }
}
