//! The value of `-m`: which ranks a node gets, and how its tasks are spread over its sockets.

use std::str::FromStr;

use crate::stock::OverSockets;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Distribution {
    /// The nodes take turns, with so many ranks each time. `None` for `block`.
    turn: Option<usize>,
    pub over_sockets: OverSockets,
}

impl Distribution {
    pub fn takes_turns(self) -> bool {
        self.turn.is_some()
    }

    /// The rank of the task with this local rank on the first of so many nodes.
    pub fn rank(self, local_rank: usize, nodes: usize) -> usize {
        self.turn.map_or(local_rank, |turn| {
            local_rank / turn * turn * nodes + local_rank % turn
        })
    }
}

impl FromStr for Distribution {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str =
            "expected block, cyclic or plane=N, and after a colon block, cyclic or fcyclic";
        if let Some(size) = text.strip_prefix("plane=") {
            let turn = size.parse::<std::num::NonZeroU16>().or(Err(FORMS))?;
            return Ok(Self {
                turn: Some(turn.get().into()),
                over_sockets: OverSockets::Plane,
            });
        }
        // A third level orders a socket's cores, and Slurm's binding does not follow it.
        let mut levels = text.trim_end_matches(",NoPack").split(':');
        let turn = match levels.next() {
            Some("block" | "*") => None,
            Some("cyclic") => Some(1),
            _ => return Err(FORMS),
        };
        let over_sockets = match levels.next() {
            None | Some("cyclic" | "*") => OverSockets::Cyclic,
            Some("block") => OverSockets::Block,
            Some("fcyclic") => OverSockets::FullyCyclic,
            _ => return Err(FORMS),
        };
        Ok(Self { turn, over_sockets })
    }
}
