//! A device, as the runtime of one task numbers it.

use crate::Ordinal;
use crate::placement::GpuPosition;

/// One device of the task's runtime: a GPU, a MIG instance, or a tile of an Intel GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NumberedDevice {
    pub ordinal: Ordinal,
    pub gpu: GpuPosition,
    /// One tile of the GPU with that ordinal, where Level Zero counts whole GPUs.
    pub tile: Option<u8>,
}
