/* Which processes hold a GPU. The real driver lists the processes that own an object of a given class on a GPU.
 *
 * Here each owner locks one byte of a shared file. So the kernel forgets the owner when it ends, and reports its PID in
 * the namespace of the process that asks, as the real driver does. */
#include "driver.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>

#include "class/cl00de.h"

/* The most owners for one class on one GPU. */
#define SLOTS 128
#define PERCENT_WHEN_BUSY 90

/* There is one file for each host name, since the lab's nodes share a machine. */
static int ledger(void)
{
	static int fd = -1;
	if (fd < 0) {
		char path[128] = "/dev/shm/nvidia-ledger-";
		gethostname(path + strlen(path), 64);
		/* In a sticky directory, the kernel refuses O_CREAT on another user's file. */
		fd = open(path, O_RDWR | O_CLOEXEC);
		if (fd < 0 && (fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) >= 0)
			fchmod(fd, 0666);
	}
	return fd;
}

/* The kernel would merge the locks of neighbouring bytes, so every second byte is used. */
static struct flock lock_for(const struct gpu *gpu, NvU32 class, int slot)
{
	off_t table = (off_t) gpu->minor << 16 | (class & 0xffff);
	return (struct flock){.l_type = F_WRLCK, .l_start = (table * SLOTS + slot) * 2, .l_len = 1};
}

void hold(const struct gpu *gpu, NvU32 class)
{
	for (int slot = 0; slot < SLOTS; slot++) {
		struct flock lock = lock_for(gpu, class, slot);
		if (!fcntl(ledger(), F_SETLK, &lock))
			return;
	}
}

static bool contains(const NvU32 *pids, unsigned count, NvU32 pid)
{
	for (unsigned at = 0; at < count; at++)
		if (pids[at] == pid)
			return true;
	return false;
}

unsigned list_holders(const struct gpu *gpu, NvU32 class, NvU32 *pids, unsigned most)
{
	unsigned count = 0;
	for (int slot = 0; slot < SLOTS && count < most; slot++) {
		/* This form of the question also reports the caller's own locks. */
		struct flock lock = lock_for(gpu, class, slot);
		bool is_held = !fcntl(ledger(), F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK && lock.l_pid > 0;
		if (is_held && !contains(pids, count, lock.l_pid))
			pids[count++] = lock.l_pid;
	}
	return count;
}

/* Writes the page that the driver shares with NVML, once, when NVML maps it. A GPU is busy while it has a context. */
int write_utilization(const struct gpu *gpu, int fd)
{
	NvU32 pid;
	struct timespec now;
	NV00DE_SHARED_DATA page = {0};
	clock_gettime(CLOCK_REALTIME, &now);
	page.perfDevUtil.lastModifiedTimestamp = now.tv_sec * 1000000000ull + now.tv_nsec;
	page.perfDevUtil.info.gpuPercentBusy = list_holders(gpu, gpu->model->compute_class, &pid, 1) ? PERCENT_WHEN_BUSY : 0;
	return pwrite(fd, &page, sizeof page, 0) < 0 ? -1 : 0;
}
