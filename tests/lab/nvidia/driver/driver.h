/* A stand-in for NVIDIA's kernel driver, over which NVIDIA's real libcuda, NVML, nvidia-smi and MPS server run.
 *
 * It is a preloaded library. It answers the requests that those programs make to list devices and to make a context,
 * in the formats of the headers of NVIDIA's open kernel modules. Those formats change with the driver, so the headers
 * and the programs must be of one version. No kernel runs on a GPU, and MIG is not simulated.
 *
 * gpus.c       the GPUs, from the lab's /proc/driver/nvidia
 * files.c      opening the device files; the real device cgroup decides first
 * ioctl.c      the requests on those files, and the objects that a process allocates
 * controls.c   the facts about a GPU
 * processes.c  which processes hold a GPU, and its utilization
 * channels.c   just enough of a GPU's command processor for a context to start
 *
 * NVIDIA_LAB_LOG=1 prints each request. NVIDIA_LAB_GPUS=DIRECTORY takes the GPUs from a copy of /proc/driver/nvidia/gpus. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvtypes.h"
#include "nvos.h"
#include "alloc/alloc_channel.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define LOG(...) ((void) (getenv("NVIDIA_LAB_LOG") && fprintf(stderr, __VA_ARGS__)))
/* The library is built with hidden symbols, so only these replace the C library's. */
#define INTERPOSED __attribute__((visibility("default")))

#define NVIDIA_PCI_VENDOR 0x10de

/* What CUDA needs to know of a kind of GPU. It lists the one with the newer architecture first. */
struct model {
	unsigned pci_device, architecture, implementation, sm_version;
	/* Graphics processing clusters, and the texture processing clusters in each. */
	unsigned gpcs, tpcs;
	/* The classes of the objects that differ between architectures. */
	NvU32 channel_class, copy_class, compute_class, usermode_class, other_class;
};

struct gpu {
	unsigned id, domain, bus, slot, minor;
	const struct model *model;
	char name[64], uuid_text[48];
	unsigned char uuid[16];
};

/* gpus.c */
extern struct gpu gpus[];
extern int gpu_count;
void read_gpus(void);
struct gpu *gpu_with_id(unsigned id);

/* files.c */
enum device { NOT_OURS, GPU_DEVICE, CONTROL_DEVICE, UVM_DEVICE };
enum device device_behind(int fd);

/* controls.c: fills in the parameters, and returns a status. */
NvU32 answer_control(NvU32 command, void *parameters, struct gpu *gpu);

/* processes.c */
void hold(const struct gpu *gpu, NvU32 class);
unsigned list_holders(const struct gpu *gpu, NvU32 class, NvU32 *pids, unsigned most);
int write_utilization(const struct gpu *gpu, int fd);

/* channels.c */
void add_channel(const NV_CHANNEL_ALLOC_PARAMS *parameters);
