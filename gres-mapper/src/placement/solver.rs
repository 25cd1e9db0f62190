//! Puts items into bins at the least total cost: a transportation problem.
//!
//! Items enter one at a time along a shortest augmenting path, which keeps the partial solution
//! optimal. Each path ends in a sink behind the bins. The prices that prove optimality then show
//! which moves cost nothing, and those moves settle the ties.

use std::ops::RangeInclusive;

/// Sets of bins, with the sink, are bits of a `u128`.
pub(crate) const MAX_BINS: usize = 127;
/// The toll for a place above a bin's minimum. It outweighs all costs, so minima fill first.
const ABOVE_MINIMUM: i64 = 1 << 44;
const UNREACHED: i64 = i64::MAX / 2;

/// Returns each item's bin, given a row of costs for each item and the size that each bin may have.
///
/// Of the cheapest solutions it is the one that gives the first item the lowest bin, then the
/// second, and so on. The sizes must admit a solution.
pub(crate) fn solve(costs: &[u32], sizes: &[RangeInclusive<usize>]) -> Vec<usize> {
    let bins = sizes.len();
    let items = costs.len() / sizes.len();
    let members = vec![Vec::new(); bins];
    let mut solver = Solver {
        costs,
        sizes,
        members,
        bin: vec![0; items],
        price: vec![0; bins + 1],
    };
    let mut reach = vec![0; bins];
    let mut tolls = vec![0; bins];
    let mut mover = vec![0; bins];
    (0..items).for_each(|item| solver.insert(item, &mut reach, &mut tolls, &mut mover));
    solver.settle_ties()
}

struct Solver<'a> {
    costs: &'a [u32],
    sizes: &'a [RangeInclusive<usize>],
    members: Vec<Vec<usize>>,
    bin: Vec<usize>,
    /// For each bin, and last for the sink. No move has a negative cost after prices.
    price: Vec<i64>,
}

impl<'a> Solver<'a> {
    fn row(&self, item: usize) -> &'a [u32] {
        &self.costs[item * self.sizes.len()..][..self.sizes.len()]
    }

    fn priced(&self, item: usize, bin: usize) -> i64 {
        i64::from(self.row(item)[bin]) - self.price[bin]
    }

    /// The priced toll for a bin's place number `place`, if it has one.
    fn toll(&self, bin: usize, place: usize) -> Option<i64> {
        let toll = if place < *self.sizes[bin].start() {
            0
        } else {
            ABOVE_MINIMUM
        };
        (place < *self.sizes[bin].end())
            .then(|| toll + self.price[bin] - self.price[self.sizes.len()])
    }

    /// Dijkstra's search from `item` to the sink. `mover[bin]` is the item that would enter `bin`.
    fn insert(&mut self, item: usize, reach: &mut [i64], tolls: &mut [i64], mover: &mut [usize]) {
        let bins = self.sizes.len();
        let reach = &mut reach[..bins];
        let tolls = &mut tolls[..bins];
        let mover = &mut mover[..bins];
        for bin in 0..bins {
            (reach[bin], mover[bin]) = (self.priced(item, bin), item);
            tolls[bin] = self.toll(bin, self.members[bin].len()).unwrap_or(UNREACHED);
        }
        let mut settled = 0u128;
        let mut previous = (&[][..], 0);
        let (length, mut end) = loop {
            let mut exit = (UNREACHED, 0);
            let mut next = (UNREACHED, 0);
            for bin in 0..bins {
                let far = reach[bin];
                if tolls[bin] != UNREACHED && far + tolls[bin] < exit.0 {
                    exit = (far + tolls[bin], bin);
                }
                if far < next.0 && settled & (1 << bin) == 0 {
                    next = (far, bin);
                }
            }
            let (far, from) = next;
            if exit.0 <= far {
                break exit;
            }
            settled |= 1 << from;
            for &member in &self.members[from] {
                // Tasks on one socket have one row, and a second of them can reach nothing new.
                let row = self.row(member);
                let base = far - self.priced(member, from);
                if base >= previous.1 && row == previous.0 {
                    continue;
                }
                previous = (row, base);
                let row = &row[..bins];
                let price = &self.price[..bins];
                for to in 0..bins {
                    let through = base + i64::from(row[to]) - price[to];
                    if through < reach[to] {
                        (reach[to], mover[to]) = (through, member);
                    }
                }
            }
        };
        for (price, &far) in self.price.iter_mut().zip(&*reach) {
            if far < length {
                *price += far - length;
            }
        }
        loop {
            let moved = mover[end];
            self.members[end].push(moved);
            end = std::mem::replace(&mut self.bin[moved], end);
            if moved == item {
                return;
            }
            self.members[end].retain(|member| *member != moved);
        }
    }

    /// Moves each item in turn to the lowest bin from which free moves of later items lead back.
    fn settle_ties(mut self) -> Vec<usize> {
        let sink = self.sizes.len();
        let mut free = vec![0u128; self.bin.len()];
        for (item, bins) in free.iter_mut().enumerate() {
            let paid = self.priced(item, self.bin[item]);
            for to in 0..sink {
                if self.priced(item, to) == paid {
                    *bins |= 1 << to;
                }
            }
        }
        let mut filled: Vec<usize> = self.members.iter().map(Vec::len).collect();
        // For each bin that leads home: where to go next, and which item moves there.
        let mut onward = vec![(0, None); sink + 1];
        for item in 0..free.len() {
            let home = self.bin[item];
            let wanted = free[item] & ((1 << home) - 1);
            let mut leads_home = 1u128 << home;
            let mut before = 0;
            while wanted != 0
                && leads_home != before
                && leads_home & (1 << wanted.trailing_zeros()) == 0
            {
                before = leads_home;
                let mut link = |from: usize, to: u128, mover: Option<usize>| {
                    if leads_home & (1 << from) == 0 && leads_home & to != 0 {
                        onward[from] = ((leads_home & to).trailing_zeros() as usize, mover);
                        leads_home |= 1 << from;
                    }
                };
                (item + 1..free.len())
                    .for_each(|later| link(self.bin[later], free[later], Some(later)));
                for (bin, &count) in filled.iter().enumerate() {
                    if count > 0 && self.toll(bin, count - 1) == Some(0) {
                        link(sink, 1 << bin, None);
                    }
                    if self.toll(bin, count) == Some(0) {
                        link(bin, 1 << sink, None);
                    }
                }
            }
            if wanted & leads_home == 0 {
                continue;
            }
            let mut to = (wanted & leads_home).trailing_zeros() as usize;
            let mut mover = Some(item);
            loop {
                if let Some(mover) = mover {
                    filled[std::mem::replace(&mut self.bin[mover], to)] -= 1;
                    filled[to] += 1;
                }
                if to == home {
                    break;
                }
                (to, mover) = onward[to];
            }
        }
        self.bin
    }
}
