//! The tiles of Intel's GPUs, under `per-task`.

use super::device::NumberedDevice;
use crate::Environment;
use crate::mapping::plan::Plan;
use crate::placement::Sharing;
use crate::runtime::counts_whole_cards;

/// Divides the tiles of one Intel GPU among the tasks that share it. `card` has the GPU's devices.
pub(crate) fn own_tiles(
    plan: &Plan,
    env: &Environment,
    card: Vec<NumberedDevice>,
    sharing: &Sharing,
) -> Vec<NumberedDevice> {
    if sharing.tasks <= 1 {
        return card;
    }
    let tiles = match card[..] {
        [whole] if counts_whole_cards(env) => {
            let count = plan.allocation[whole.gpu].gpu.map_or(1, |gpu| gpu.tiles);
            (0..count)
                .map(|tile| NumberedDevice {
                    tile: Some(tile),
                    ..whole
                })
                .collect()
        }
        _ => card.clone(),
    };
    if tiles.len() <= 1 {
        return card;
    }
    let first = sharing.turn * tiles.len() / sharing.tasks;
    let end = (sharing.turn + 1) * tiles.len() / sharing.tasks;
    tiles[first..end.max(first + 1)].to_vec()
}
