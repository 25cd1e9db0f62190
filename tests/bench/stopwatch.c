/* A SPANK plugin that loads gpu-remap, passes each hook on to it, and logs its CPU time and page faults.
 * With the argument "floor" it does nothing but set as many variables as a repair does.
 * The two calls of access() mark the hook in a trace of system calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

SPANK_PLUGIN(stopwatch, 1)

static long now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

static long faults(void)
{
	struct rusage usage;
	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_minflt;
}

static int set_ten(spank_t spank, int count, char **arguments)
{
	for (char name[] = "FLOOR_0"; name[6] <= '9'; name[6]++)
		spank_setenv(spank, name, "0,1,2,3,4,5,6,7", 1);
	return 0;
}

static int pass(const char *name, spank_t spank, int count, char **arguments)
{
	static void *plugin;
	if (!plugin)
		plugin = dlopen("/opt/lib/gpu_remap.so", RTLD_NOW);
	int (*hook)(spank_t, int, char **) = dlsym(plugin, name);
	int is_floor = count > 0 && !strcmp(arguments[0], "floor");
	if (is_floor && !strcmp(name, "slurm_spank_task_init"))
		hook = set_ten;
	else if (is_floor)
		return 0;
	long earlier = faults();
	access("/hook-begins", F_OK);
	long begin = now();
	int result = hook(spank, count, arguments);
	long end = now();
	access("/hook-ends", F_OK);
	long taken = faults() - earlier;
	if (spank_remote(spank)) {
		int log = open("/tmp/hooks", O_WRONLY | O_APPEND);
		dprintf(log, "%s %ld %ld\n", name, end - begin, taken);
		close(log);
	}
	return result;
}

#define HOOK(name) \
	int slurm_spank_##name(spank_t spank, int count, char **arguments) \
	{ \
		return pass("slurm_spank_" #name, spank, count, arguments); \
	}
HOOK(init)
HOOK(init_post_opt)
HOOK(user_init)
HOOK(task_post_fork)
HOOK(task_init)
HOOK(exit)
