//! The makers of GPUs, and the variables that select GPUs.

use std::fmt;

/// Whose runtime drives a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "lowercase")
)]
#[non_exhaustive]
pub enum Vendor {
    /// CUDA
    Nvidia,
    /// ROCm
    Amd,
    /// Level Zero
    Intel,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
            Self::Intel => "Intel",
        })
    }
}

/// A variable that selects GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Selector {
    /// `CUDA_VISIBLE_DEVICES`
    Cuda,
    /// `ROCR_VISIBLE_DEVICES`
    Rocr,
    /// `HIP_VISIBLE_DEVICES`
    Hip,
    /// `ZE_AFFINITY_MASK`
    LevelZero,
    /// `GPU_DEVICE_ORDINAL`
    Opencl,
}

impl Selector {
    /// Every selection variable.
    pub const ALL: &[Self] = &[
        Self::Cuda,
        Self::Rocr,
        Self::Hip,
        Self::LevelZero,
        Self::Opencl,
    ];
    /// The variables that Slurm sets when `gres.conf` has no `Flags=`.
    pub const SLURM_DEFAULT: &[Self] = &[Self::Cuda, Self::Rocr, Self::LevelZero, Self::Opencl];

    /// The variable's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA_VISIBLE_DEVICES",
            Self::Rocr => "ROCR_VISIBLE_DEVICES",
            Self::Hip => "HIP_VISIBLE_DEVICES",
            Self::LevelZero => "ZE_AFFINITY_MASK",
            Self::Opencl => "GPU_DEVICE_ORDINAL",
        }
    }

    /// The vendor whose runtime reads this variable. `None` for OpenCL's variable.
    pub fn vendor(self) -> Option<Vendor> {
        match self {
            Self::Cuda => Some(Vendor::Nvidia),
            Self::Rocr | Self::Hip => Some(Vendor::Amd),
            Self::LevelZero => Some(Vendor::Intel),
            Self::Opencl => None,
        }
    }
}
