/* The kernel refuses to show a KFD node's properties to a process whose cgroup denies that GPU.
 * Preloaded into every process of an AMD node, this does the same for the lab's plain files. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NODES "/sys/class/kfd/kfd/topology/nodes/"

int open(const char *path, int flags, ...)
{
	char render[256];
	if (!strncmp(path, NODES, strlen(NODES)) && strstr(path, "/properties")) {
		snprintf(render, sizeof render, "/run/kfd/%s", path + strlen(NODES));
		if (access(render, R_OK) && errno == EPERM)
			return -1;
	}
	va_list rest;
	va_start(rest, flags);
	int (*next)(const char *, int, ...) = dlsym(RTLD_NEXT, "open");
	int fd = next(path, flags, va_arg(rest, int));
	va_end(rest);
	return fd;
}

int open64(const char *path, int flags, ...) __attribute__((alias("open")));
