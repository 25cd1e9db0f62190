//! Memory that the tasks still share with `slurmstepd` and each other after `fork`, and lose at `exec`.
//! `slurmstepd` only writes to it.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gres_mapper::Peers;

use crate::ffi;

/// How long a task waits for one that has not reported, and has probably failed to start.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(200);
/// The values of [`Shared::peers`].
const UNDECIDED: u32 = 0;
const FREE: u32 = 1;
const CONFINED: u32 = 2;
const UNKNOWN: u32 = 3;

#[derive(Clone, Copy)]
pub(crate) struct Shared {
    /// Whether a task has warned.
    warned: &'static AtomicU32,
    /// How many tasks have found that they reach all the step's GPUs.
    free_tasks: &'static AtomicU32,
    peers: &'static AtomicU32,
    seat_count: &'static AtomicU32,
    seats: &'static [AtomicU32],
}

impl Shared {
    pub fn new(most_seats: usize) -> Option<Self> {
        let [warned, free_tasks, peers, seat_count, seats @ ..] = ffi::shared_words(4 + most_seats)? else {
            return None;
        };
        Some(Self { warned, free_tasks, peers, seat_count, seats })
    }

    /// True for the first task that asks.
    pub fn claim_warning(self) -> bool {
        self.warned.swap(1, SeqCst) == 0
    }

    pub fn seats(self) -> Vec<u32> {
        self.seats.iter().take(self.seat_count.load(SeqCst) as usize).map(|seat| seat.load(SeqCst)).collect()
    }

    pub fn post(self, seats: impl Iterator<Item = u32>) {
        let posted = self.seats.iter().zip(seats).map(|(cell, seat)| cell.store(seat, SeqCst)).count();
        self.seat_count.store(posted as u32, SeqCst);
    }

    /// Gives each of the node's `tasks` the same answer. Only a task can test its own cgroup, so one
    /// that reaches all the step's GPUs waits until all have, or one has not.
    pub fn agree_on_peers(self, reaches_all: bool, tasks: usize) -> Peers {
        let decide = |answer: u32| {
            let _ = self.peers.compare_exchange(UNDECIDED, answer, SeqCst, SeqCst);
        };
        if !reaches_all {
            decide(CONFINED);
        } else if self.free_tasks.fetch_add(1, SeqCst) as usize + 1 == tasks {
            decide(FREE);
        }
        let start = Instant::now();
        loop {
            match self.peers.load(SeqCst) {
                UNDECIDED if start.elapsed() > PATIENCE => decide(UNKNOWN),
                UNDECIDED => std::thread::sleep(PAUSE),
                FREE => return Peers::Free,
                CONFINED => return Peers::Confined,
                _ => return Peers::Unknown,
            }
        }
    }
}
