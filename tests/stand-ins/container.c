/* A SPANK plugin that, like pyxis with ENROOT_RESTRICT_DEV, gives a task a /dev without GPUs
 * before the next plugin's task_init runs. */
#define _GNU_SOURCE
#include <sched.h>
#include <slurm/spank.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

SPANK_PLUGIN(container, 1)

int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	return unshare(CLONE_NEWNS) || mount(NULL, "/dev", NULL, MS_PRIVATE, NULL) ||
	       mount("dev", "/dev", "tmpfs", 0, "mode=755") || mknod("/dev/null", S_IFCHR, makedev(1, 3)) ||
	       chmod("/dev/null", 0666) ? -1 : 0;
}
