/* Prints the render minor of each device that AMD's real HIP lists. kfd-driver.c gives a GPU that many GiB, since
 * the partitions of a GPU have one PCI address. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
	void *hip = dlopen("libamdhip64.so.6", RTLD_NOW);
	if (!hip)
		return fprintf(stderr, "%s\n", dlerror()), 2;
	int (*count_devices)(int *) = dlsym(hip, "hipGetDeviceCount");
	int (*memory_of)(size_t *, int) = dlsym(hip, "hipDeviceTotalMem");
	int count = 0, status = count_devices(&count);
	if (status != 0 && status != 100)
		return fprintf(stderr, "hipGetDeviceCount gives error %d\n", status), 2;
	for (int device = 0; device < count; device++) {
		size_t bytes = 0;
		memory_of(&bytes, device);
		printf("%s%zu", device ? "," : "", bytes >> 30);
	}
	puts("");
	fflush(stdout);
	_Exit(0);
}
