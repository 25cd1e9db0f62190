/* A SPANK plugin that, like pyxis with ENROOT_RESTRICT_DEV, gives a task a /dev of its own before the next plugin's
 * task_init runs. It has no GPU or, with CONTAINER_HAS_GPUS, those that the node's first task can open. */
#define _GNU_SOURCE
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

SPANK_PLUGIN(container, 1)

#define GPUS 8

static int make_device(const char *path, dev_t number)
{
	return mknod(path, S_IFCHR, number) || chmod(path, 0666);
}

/* The task is not yet behind its own device filter, so it can make the files of all the step's GPUs. */
int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	char path[32];
	if (unshare(CLONE_NEWNS) || mount(NULL, "/dev", NULL, MS_PRIVATE, NULL) ||
	    mount("dev", "/dev", "tmpfs", 0, "mode=777") || make_device("/dev/null", makedev(1, 3)))
		return -1;
	if (spank_getenv(spank, "CONTAINER_HAS_GPUS", path, sizeof path))
		return 0;
	for (int minor = 0; minor < GPUS; minor++) {
		snprintf(path, sizeof path, "/dev/nvidia%d", minor);
		make_device(path, makedev(195, minor));
	}
	return 0;
}

/* The first task makes a link, whose text has a 1 for each minor that it can open. All remove the other files. */
int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	char paths[GPUS][32], open[GPUS + 1] = "";
	for (int minor = 0; minor < GPUS; minor++) {
		snprintf(paths[minor], sizeof paths[minor], "/dev/nvidia%d", minor);
		open[minor] = access(paths[minor], R_OK) ? '0' : '1';
	}
	symlink(open, "/tmp/first-task");
	readlink("/tmp/first-task", open, GPUS);
	for (int minor = 0; minor < GPUS; minor++)
		if (open[minor] == '0')
			unlink(paths[minor]);
	return 0;
}
