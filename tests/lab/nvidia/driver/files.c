/* The driver's device files, and its lines in /proc/devices and /proc/modules.
 *
 * Each device file is really opened first. The kernel answers EPERM if the device cgroup denies it, and ENXIO if the
 * cgroup allows it, because no driver is loaded. Only in the second case does the process get a stand-in descriptor. */
#include "driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>

#define NEXT(function) ((__typeof__(function) *) dlsym(RTLD_NEXT, #function))
/* The libraries map a GPU's memory through these files. Pages that are never touched cost nothing. */
#define MAPPABLE_BYTES (1L << 40)

/* By descriptor. */
static enum device devices[4096];

static bool is_tracked(int fd)
{
	return fd >= 0 && (size_t) fd < COUNT(devices);
}

enum device device_behind(int fd)
{
	return is_tracked(fd) ? devices[fd] : NOT_OURS;
}

static enum device device_at(const char *path)
{
	int minor;
	if (!strcmp(path, "/dev/nvidiactl"))
		return CONTROL_DEVICE;
	if (!strcmp(path, "/dev/nvidia-uvm"))
		return UVM_DEVICE;
	return sscanf(path, "/dev/nvidia%d", &minor) == 1 ? GPU_DEVICE : NOT_OURS;
}

INTERPOSED int open(const char *path, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	mode_t mode = va_arg(rest, mode_t);
	va_end(rest);

	enum device device = NOT_OURS;
	int fd = openat(AT_FDCWD, path, flags, mode);
	if (fd < 0 && (errno == ENXIO || errno == ENODEV) && device_at(path) != NOT_OURS) {
		device = device_at(path);
		read_gpus();
		/* The name shows in /proc/PID/fd, as the real file's would. */
		fd = memfd_create(path + strlen("/dev/"), MFD_CLOEXEC);
		if (ftruncate(fd, MAPPABLE_BYTES))
			return -1;
	}
	if (is_tracked(fd))
		devices[fd] = device;
	return fd;
}
INTERPOSED int open64(const char *, int, ...) __attribute__((alias("open")));

static FILE *file_with(const char *text)
{
	return fmemopen((void *) text, strlen(text), "r");
}

/* The libraries look for the driver's modules, and compare the device files' numbers with these. */
INTERPOSED FILE *fopen(const char *path, const char *mode)
{
	if (!strcmp(path, "/proc/devices"))
		return file_with("Character devices:\n195 nvidia\n195 nvidiactl\n507 nvidia-uvm\n508 nvidia-caps\n\n");
	if (!strcmp(path, "/proc/modules"))
		return file_with("nvidia_uvm 1 0 - Live 0x0\nnvidia 1 1 nvidia_uvm, Live 0x0\n");
	return NEXT(fopen)(path, mode);
}
INTERPOSED FILE *fopen64(const char *, const char *) __attribute__((alias("fopen")));
