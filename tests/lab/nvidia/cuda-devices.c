/* cuda-devices [SECONDS [DEVICE]]: prints the PCI address of each device that NVIDIA's real libcuda lists.
 * With SECONDS it also makes a context on a device, by default the first, and holds it for that long. It then prints
 * mps=1 if it is a client of an MPS server. It exits with 1, after CUDA's error number, if a call fails. */
#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NO_DEVICE 100
#define INVALID_DEVICE 101
#define ATTRIBUTE_MPS_ENABLED 133
#define CUDA(name, ...) ((int (*)()) dlsym(cuda, #name))(__VA_ARGS__)

static void check(int status)
{
	if (status) {
		printf("error=%d\n", status);
		exit(1);
	}
}

int main(int count, char **arguments)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
	if (!cuda) {
		fprintf(stderr, "%s\n", dlerror());
		return 2;
	}
	int devices = 0, status = CUDA(cuInit, 0);
	if (status != NO_DEVICE && status != INVALID_DEVICE) {
		check(status);
		check(CUDA(cuDeviceGetCount, &devices));
	}
	for (int ordinal = 0, device; ordinal < devices; ordinal++) {
		char address[32];
		check(CUDA(cuDeviceGet, &device, ordinal));
		check(CUDA(cuDeviceGetPCIBusId, address, sizeof address, device));
		for (char *letter = address; *letter; letter++)
			*letter = tolower(*letter);
		printf("%s%s", ordinal ? "," : "", address);
	}
	if (count > 1) {
		int is_client, device = count > 2 ? atoi(arguments[2]) : 0;
		check(CUDA(cuDeviceGetAttribute, &is_client, ATTRIBUTE_MPS_ENABLED, device));
		check(CUDA(cuDevicePrimaryCtxRetain, &context, device));
		printf(" mps=%d", is_client);
	}
	printf("\n");
	fflush(stdout);
	sleep(count > 1 ? atoi(arguments[1]) : 0);
	return 0;
}
