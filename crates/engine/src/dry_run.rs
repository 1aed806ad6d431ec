//! One rank of a job whose other ranks do not exist.

use polyrail_link::Link;

use crate::Core;

impl<L: Link> Core<L> {
    /// Whether sends to other ranks vanish, and receives from them get zeros at once.
    #[inline]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    #[cold]
    pub(crate) fn receive_zeros(&mut self, id: u32) {
        let op = &mut self.state.ops[id as usize];
        let zeros = vec![0; 4096usize.next_multiple_of(op.element as usize)];
        op.len = op.memory.size();
        for offset in (0..op.len).step_by(zeros.len()) {
            op.memory.write(offset, &zeros[..zeros.len().min(op.len - offset)]);
        }
        self.state.finish(id);
    }
}
