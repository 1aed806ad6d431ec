//! Ranks that are threads or tasks of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use polyrail_link::{ErrorKind, Exchange, Result, async_trait};

/// The exchanges of `size` ranks within this process, by rank. With a size of 1, a rank is alone.
pub fn in_process(size: usize) -> Vec<InProcess> {
    let table = Table { seats: (0..size).map(|_| Seat::default()).collect(), departed: Vec::new() };
    let table = Arc::new(Mutex::new(table));
    (0..size).map(|rank| InProcess { rank, size, table: table.clone() }).collect()
}

/// One rank's end of [`in_process`]. It never blocks a thread. Dropping it fails the ranks that wait for it.
#[derive(Debug)]
pub struct InProcess {
    rank: usize,
    size: usize,
    table: Arc<Mutex<Table>>,
}

#[derive(Debug)]
struct Table {
    seats: Vec<Seat>,
    /// The ranks that were dropped, in that order.
    departed: Vec<usize>,
}

#[derive(Debug, Default)]
struct Seat {
    /// What the rank gave to rounds that are not complete.
    given: VecDeque<Vec<u8>>,
    /// The last complete round, until the rank takes it.
    gathered: Option<Vec<Vec<u8>>>,
    waker: Option<Waker>,
}

impl InProcess {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn give(&self, mine: Vec<u8>) {
        let mut table = self.table();
        table.seats[self.rank].given.push_back(mine);
        if table.seats.iter().all(|seat| !seat.given.is_empty()) {
            let round: Vec<_> = table.seats.iter_mut().filter_map(|seat| seat.given.pop_front()).collect();
            table.seats.iter_mut().for_each(|seat| seat.gathered = Some(round.clone()));
            wake_all(table);
        }
    }

    fn poll_round(&self, waker: &Waker) -> Poll<Result<Vec<Vec<u8>>>> {
        let mut table = self.table();
        let seat = &mut table.seats[self.rank];
        if let Some(round) = seat.gathered.take_if(|_| seat.given.is_empty()) {
            return Poll::Ready(Ok(round));
        }
        seat.waker = Some(waker.clone());
        match table.departed.iter().find(|&&rank| table.seats[rank].given.is_empty()) {
            Some(&rank) => {
                Poll::Ready(
                    Err(ErrorKind::PeerFailed { rank, cause: "it left before it met the others".into() }.into()),
                )
            }
            None => Poll::Pending,
        }
    }
}

fn wake_all(mut table: MutexGuard<'_, Table>) {
    let wakers: Vec<_> = table.seats.iter_mut().filter_map(|seat| seat.waker.take()).collect();
    drop(table);
    wakers.into_iter().for_each(Waker::wake);
}

#[async_trait]
impl Exchange for InProcess {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn is_private(&self) -> bool {
        true
    }

    /// If the future is dropped after its first poll, the others still get `mine`.
    async fn all_gather(&mut self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.give(mine);
        std::future::poll_fn(|context| self.poll_round(context.waker())).await
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        let mut table = self.table();
        table.departed.push(self.rank);
        wake_all(table);
    }
}
