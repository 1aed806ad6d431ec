//! The CPUs that a thread may run on.

use std::ffi::c_ulong;
use std::io;

use serde::{Deserialize, Serialize};

const WORD_BITS: usize = c_ulong::BITS as usize;

/// An affinity mask of any size. The C library's `cpu_set_t` ends at 1,024 CPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuMask(Vec<c_ulong>);

impl CpuMask {
    /// The kernel refuses a buffer that is shorter than its count of possible CPUs, which is at most 8,192 today.
    pub const MAX_CPUS: usize = 1 << 16;

    /// The calling thread's mask.
    pub fn read_affinity() -> io::Result<Self> {
        let mut words: Vec<c_ulong> = vec![0; Self::MAX_CPUS / WORD_BITS];
        // SAFETY: `words` is writable for the size that is passed.
        match unsafe { libc::sched_getaffinity(0, size_of_val(&*words), words.as_mut_ptr().cast()) } {
            0 => Ok(Self(words).iter().collect()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Binds the calling thread to these CPUs. It is async-signal-safe.
    pub fn set_affinity(&self) -> io::Result<()> {
        // SAFETY: the words are readable for the size that is passed.
        match unsafe { libc::sched_setaffinity(0, size_of_val(&*self.0), self.0.as_ptr().cast()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The CPU numbers, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let words = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        words.flat_map(|(index, word)| {
            (0..WORD_BITS).filter(move |bit| word >> bit & 1 == 1).map(move |bit| index * WORD_BITS + bit)
        })
    }
}

impl FromIterator<usize> for CpuMask {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            words.resize(words.len().max(cpu / WORD_BITS + 1), 0);
            words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
        }
        Self(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mask_holds_cpus_beyond_1024() {
        let cpus = [0, 63, 64, 1024, 8191];
        assert!(cpus.into_iter().rev().collect::<CpuMask>().iter().eq(cpus));
    }
}
