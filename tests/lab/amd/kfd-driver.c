/* Stands in for AMD's kernel driver and for libdrm, as far as the real ROCr and HIP need them to list devices.
 * Each device file is really opened first, so the kernel's device cgroup decides which GPUs a process has.
 * The topology is the lab's /sys/class/kfd, filled out to that of an MI250X. No work ever runs on a GPU. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TOPOLOGY "/sys/devices/virtual/kfd/kfd/topology/"
#define LAB_NODES "/sys/class/kfd/kfd/topology/nodes"
#define RENDER "/dev/dri/renderD"
#define NEXT(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))
#define STARTS(text, start) (!strncmp(text, start, strlen(start)))
#define GPU_ID(node) (1000 + (node))

static int kfd = -1;

/* What the runtime maps in place of a device. */
static int device_memory(void)
{
	int fd = memfd_create("gpu", MFD_CLOEXEC);
	return ftruncate(fd, 1L << 46) ? -1 : fd;
}

int open(const char *path, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	int fd = syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, int));
	va_end(rest);
	int lacks_only_a_driver = fd < 0 && (errno == ENXIO || errno == ENODEV);
	if (lacks_only_a_driver && !strcmp(path, "/dev/kfd"))
		return kfd = device_memory();
	if (lacks_only_a_driver && STARTS(path, RENDER))
		return device_memory();
	/* This takes the place of kfd-denial.c's function, which must still hide a denied GPU's properties. */
	if (fd >= 0 && STARTS(path, LAB_NODES) && !(flags & O_DIRECTORY))
		return close(fd), NEXT(open)(path, flags);
	return fd;
}
int open64(const char *, int, ...) __attribute__((alias("open")));
int __open_2(const char *path, int flags) { return open(path, flags, 0); }

/* Reads a node's properties in the lab, and returns its render minor: 0 for CPUs, and -1 if there is no such node. */
static int read_node(int node, char text[1000])
{
	char path[99];
	sprintf(path, LAB_NODES "/%d/properties", node);
	int fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY), length = fd < 0 ? -1 : read(fd, text, 999);
	close(fd);
	if (length < 0)
		return -1;
	text[length] = 0;
	return atoi(strstr(text, "drm_render_minor ") + strlen("drm_render_minor "));
}

static ssize_t refuse(void *cookie, char *buffer, size_t size) { return errno = EPERM, -1; }
static FILE *file_with(const char *text) { return fmemopen(strdup(text), strlen(text), "r"); }

FILE *fopen(const char *path, const char *mode)
{
	if (!STARTS(path, TOPOLOGY))
		return NEXT(fopen)(path, mode);
	char text[4096], name[99], in_lab[1000], render[64];
	int node;
	path += strlen(TOPOLOGY);
	if (sscanf(path, "nodes/%d/%98s", &node, name) != 2)
		return file_with(STARTS(path, "generation_id") ? "1\n" : "platform_oem 0\n");
	int minor = read_node(node, in_lab);
	if (minor < 0)
		return NULL;
	/* As in the kernel, a denied GPU's files open, and reading them fails. */
	sprintf(render, RENDER "%d", minor);
	if (minor && access(render, R_OK) && errno == EPERM)
		return fopencookie(NULL, "r", (cookie_io_functions_t){.read = refuse});

	if (!strcmp(name, "gpu_id"))
		sprintf(text, "%d\n", minor ? GPU_ID(node) : 0);
	else if (!strcmp(name, "properties") && !minor)
		sprintf(text, "cpu_cores_count 1\nsimd_count 0\nmem_banks_count 1\ncpu_core_id_base 0\n");
	else if (!strcmp(name, "properties"))
		sprintf(text,
			"%scaches_count 2\nmem_banks_count 1\nio_links_count 1\nmax_waves_per_simd 8\nlds_size_in_kb 64\n"
			"wave_front_size 64\narray_count 8\nsimd_arrays_per_engine 1\ncu_per_simd_array 14\nsimd_per_cu 4\n"
			"max_slots_scratch_cu 32\ngfx_target_version 90010\ndevice_id 29708\nnum_sdma_engines 2\n"
			"num_sdma_queues_per_engine 8\nnum_cp_queues 24\nmax_engine_clk_fcompute 1700\nfw_version 78\n"
			"capability 8704\nnum_xcc 1\n",
			in_lab);
	else if (STARTS(name, "mem_banks/"))
		sprintf(text, "heap_type %d\nsize_in_bytes %ld\nflags 0\nwidth 4096\nmem_clk_max 1600\n", minor > 0,
			(minor ?: 64L) << 30);
	else if (STARTS(name, "caches/"))
		sprintf(text, "processor_id_low 0\nlevel %d\nsize 16\ncache_line_size 64\ntype 9\n",
			1 + atoi(name + strlen("caches/")));
	else if (STARTS(name, "io_links/"))
		sprintf(text, "type 2\nnode_from %d\nnode_to 0\nweight 20\nflags 1\n", node);
	else
		return errno = ENOENT, NULL;
	return file_with(text);
}
FILE *fopen64(const char *, const char *) __attribute__((alias("fopen")));

/* ONE_LINK is a directory that has only the directory 0. */
DIR *opendir(const char *path)
{
	if (!strcmp(path, TOPOLOGY "nodes"))
		path = LAB_NODES;
	else if (STARTS(path, TOPOLOGY))
		path = strstr(path, "io_links") ? ONE_LINK : "/nonexistent";
	return NEXT(opendir)(path);
}

static void list_apertures(struct kfd_ioctl_get_process_apertures_new_args *asked)
{
	struct kfd_process_device_apertures *list = (void *)asked->kfd_process_device_apertures_ptr;
	char text[1000];
	unsigned count = 0;
	for (int node = 0, minor; (minor = read_node(node, text)) >= 0 && count < asked->num_of_nodes; node++)
		if (minor)
			list[count++] = (struct kfd_process_device_apertures){
				.lds_base = 1UL << 48, .lds_limit = (1UL << 48) + ~0U,
				.scratch_base = 2UL << 48, .scratch_limit = (2UL << 48) + ~0U,
				.gpuvm_base = 1 << 24, .gpuvm_limit = (1UL << 47) - 1, .gpu_id = GPU_ID(node)};
	asked->num_of_nodes = count;
}

/* Every request succeeds. Those that the runtime reads an answer from get one. */
int ioctl(int fd, unsigned long request, ...)
{
	static uint64_t next_offset = 1 << 24, handles, events;
	va_list rest;
	va_start(rest, request);
	union {
		struct kfd_ioctl_get_version_args version;
		struct kfd_ioctl_get_clock_counters_args clocks;
		struct kfd_ioctl_create_event_args event;
		struct kfd_ioctl_wait_events_args wait;
		struct kfd_ioctl_get_process_apertures_new_args apertures;
		struct kfd_ioctl_alloc_memory_of_gpu_args memory;
		struct kfd_ioctl_map_memory_to_gpu_args map;
		struct kfd_ioctl_set_xnack_mode_args xnack;
	} *asked = va_arg(rest, void *);
	va_end(rest);
	if (fd != kfd || fd < 0)
		return syscall(SYS_ioctl, fd, request, asked);
	switch (_IOC_NR(request)) {
	case _IOC_NR(AMDKFD_IOC_GET_VERSION):
		asked->version = (struct kfd_ioctl_get_version_args){1, 14};
		break;
	case _IOC_NR(AMDKFD_IOC_GET_CLOCK_COUNTERS):
		asked->clocks.system_clock_freq = 1000000000;
		break;
	case _IOC_NR(AMDKFD_IOC_CREATE_EVENT):
		asked->event.event_id = asked->event.event_slot_index = ++events;
		break;
	case _IOC_NR(AMDKFD_IOC_WAIT_EVENTS):
		usleep(20000);
		asked->wait.wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
		break;
	case _IOC_NR(AMDKFD_IOC_GET_PROCESS_APERTURES_NEW):
		list_apertures(&asked->apertures);
		break;
	case _IOC_NR(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU):
		asked->memory.handle = ++handles;
		asked->memory.mmap_offset = next_offset;
		next_offset += (asked->memory.size + 4095) & ~4095UL;
		break;
	case _IOC_NR(AMDKFD_IOC_MAP_MEMORY_TO_GPU):
	case _IOC_NR(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU):
		asked->map.n_success = asked->map.n_devices;
		break;
	case _IOC_NR(AMDKFD_IOC_SET_XNACK_MODE):
		asked->xnack.xnack_enabled = 0;
		break;
	}
	return 0;
}

int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, void **handle)
{
	*handle = (void *)(long)dup(fd);
	return 0;
}
int amdgpu_device_deinitialize(void *handle) { return 0; }
int amdgpu_device_get_fd(void *handle) { return (long)handle; }
const char *amdgpu_get_marketing_name(void *handle) { return "AMD Instinct MI250X"; }
int amdgpu_query_gpu_info(void *handle, void *info) { return memset(info, 0, 200), 0; }
int drmOpenRender(int minor) { return device_memory(); }
