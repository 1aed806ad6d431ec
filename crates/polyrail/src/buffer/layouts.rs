//! Gathering from and scattering to memory that is not contiguous.
//!
//! These reach the engine only through `View::into_memory`, whose caller keeps their spans valid.

use polyrail_engine::Layout;
use polyrail_link::Span;

/// Equal blocks at a fixed distance.
pub(super) struct Blocks {
    pub(super) first: Span,
    pub(super) count: usize,
    pub(super) stride: usize,
}

impl Blocks {
    #[inline(always)]
    fn block(&self, index: usize) -> Span {
        Span::new(self.first.as_ptr().wrapping_add(index * self.stride), self.first.len())
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        (0..self.count).map(|index| self.block(index))
    }
}

/// Any spans, each with the offset at which it ends.
#[derive(Default)]
pub(super) struct Pieces(Vec<(Span, usize)>);

impl Pieces {
    pub(super) fn push(&mut self, span: Span) {
        self.0.push((span, self.total() + span.len()));
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        self.0.iter().map(|piece| piece.0)
    }
}

trait Scattered {
    fn total(&self) -> usize;

    /// Pairs each span of the range that starts at `offset`, and lies within the layout, with its part of `flat`.
    fn zip(&self, offset: usize, flat: Span, visit: impl FnMut(Span, Span));
}

impl Scattered for Blocks {
    fn total(&self) -> usize {
        self.count * self.first.len()
    }

    #[inline(always)]
    fn zip(&self, offset: usize, flat: Span, mut visit: impl FnMut(Span, Span)) {
        let len = self.first.len();
        let (index, lead) = (offset.div_ceil(len), (offset.next_multiple_of(len) - offset).min(flat.len()));
        let (whole, tail) = ((flat.len() - lead) / len, (flat.len() - lead) % len);
        visit(self.block(offset / len).part(offset % len, lead), flat.part(0, lead));
        visit(self.block(index + whole).part(0, tail), flat.part(flat.len() - tail, tail));
        let (ours, flat) = (self.block(index).as_ptr(), flat.as_ptr().wrapping_add(lead));
        let (stride, visit) = (self.stride, &mut visit);
        // A length that is known here makes each copy one load and one store.
        match len {
            4 => zip_blocks((ours, stride), flat, 4, whole, visit),
            8 => zip_blocks((ours, stride), flat, 8, whole, visit),
            16 => zip_blocks((ours, stride), flat, 16, whole, visit),
            _ => zip_blocks((ours, stride), flat, len, whole, visit),
        }
    }
}

#[inline(always)]
fn zip_blocks(
    (ours, stride): (*mut u8, usize),
    flat: *mut u8,
    len: usize,
    count: usize,
    visit: &mut impl FnMut(Span, Span),
) {
    for index in 0..count {
        visit(Span::new(ours.wrapping_add(index * stride), len), Span::new(flat.wrapping_add(index * len), len));
    }
}

impl Scattered for Pieces {
    fn total(&self) -> usize {
        self.0.last().map_or(0, |piece| piece.1)
    }

    #[inline(always)]
    fn zip(&self, offset: usize, flat: Span, mut visit: impl FnMut(Span, Span)) {
        let mut done = 0;
        for &(span, end) in &self.0[self.0.partition_point(|piece| piece.1 <= offset)..] {
            let left = end - offset - done;
            let len = left.min(flat.len() - done);
            visit(span.part(span.len() - left, len), flat.part(done, len));
            done += len;
            if done == flat.len() {
                break;
            }
        }
    }
}

macro_rules! layouts {
    ($($type:ty),+) => {$(
        impl Layout for $type {
            fn size(&self) -> usize {
                self.total()
            }

            fn read(&self, offset: usize, len: usize, out: &mut Vec<u8>) {
                assert!(offset + len <= self.total(), "a range must lie within its layout");
                out.reserve(len);
                let flat = Span::of_mut(&mut out.spare_capacity_mut()[..len]);
                // SAFETY: our spans are valid and initialised, and together they fill the `len` new bytes.
                unsafe {
                    self.zip(offset, flat, |ours, flat| flat.write(ours.bytes()));
                    out.set_len(out.len() + len);
                }
            }

            fn write(&mut self, offset: usize, bytes: &[u8]) {
                assert!(offset + bytes.len() <= self.total(), "a range must lie within its layout");
                // SAFETY: only a receive writes, and its spans are valid and its own.
                self.zip(offset, Span::of(bytes), |ours, flat| unsafe { ours.write(flat.bytes()) });
            }
        }
    )+};
}

layouts!(Blocks, Pieces);
