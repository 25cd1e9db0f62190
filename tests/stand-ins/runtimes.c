/* HIP and Level Zero's loader, as far as listing devices goes.
 *
 * GPUS is "FILE,PCI,UUID;..." in the runtime's order, with an Intel card once for each tile.
 * STATUS makes it fail to start, and REVERSED makes it a runtime that we have misunderstood. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct gpu { char file[64], pci[16], uuid[64]; };
static struct gpu gpus[64];
static int count;

static int start(void)
{
	char *list = strdup(getenv("GPUS"));
	count = 0;
	for (char *item; (item = strsep(&list, ";"));) {
		struct gpu *gpu = &gpus[count];
		if (sscanf(item, "%63[^,],%15[^,],%63s", gpu->file, gpu->pci, gpu->uuid) == 3 && !access(gpu->file, R_OK))
			count++;
	}
	return getenv("STATUS") ? atoi(getenv("STATUS")) : 0;
}

/* Entries count in order, up to the first that is invalid. A repeated one... */
enum repeat { ENDS_THE_LIST, IS_SKIPPED };
static void select_by(const char *variable, enum repeat repeat)
{
	if (!getenv(variable))
		return;
	struct gpu kept[64];
	int taken[64] = {0}, left = 0;
	char *list = strdup(getenv(variable)), *end;
	for (char *entry; (entry = strsep(&list, ","));) {
		long at = strtol(entry, &end, 10);
		if (end == entry)
			for (at = count - 1; at >= 0 && (!*entry || strncmp(gpus[at].uuid, entry, strlen(entry))); at--);
		if (at < 0 || at >= count)
			break;
		if (taken[at]++) {
			if (repeat == IS_SKIPPED)
				continue;
			break;
		}
		kept[left++] = gpus[at];
	}
	memcpy(gpus, kept, sizeof kept);
	count = left;
}

static int get(int *device, int ordinal)
{
	*device = getenv("REVERSED") ? count - 1 - ordinal : ordinal;
	return ordinal < count ? 0 : 101;
}

int hipGetDeviceCount(int *answer)
{
	int status = start();
	select_by("ROCR_VISIBLE_DEVICES", ENDS_THE_LIST);
	select_by(getenv("HIP_VISIBLE_DEVICES") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES", IS_SKIPPED);
	*answer = count;
	return status ? status : count ? 0 : 100;
}
int hipDeviceGet(int *device, int ordinal) { return get(device, ordinal); }
int hipDeviceGetPCIBusId(char *text, int size, int device) { snprintf(text, size, "%s", gpus[device].pci); return 0; }

struct pci_properties {
	uint32_t type;
	void *next;
	uint32_t domain, bus, device, function;
	int32_t generation, width;
	int64_t bandwidth;
};

int zeInit(uint32_t flags)
{
	int status = start(), left = 0;
	char mask[256], entry[16];
	snprintf(mask, sizeof mask, ",%s,", getenv("ZE_AFFINITY_MASK") ?: "");
	for (int at = 0; at < count; at++) {
		sprintf(entry, ",%d,", at);
		if (!strcmp(mask, ",,") || strstr(mask, entry))
			gpus[left++] = gpus[at];
	}
	/* compute-runtime 25.44 to 26.31 crashes here. */
	if (!left)
		raise(SIGSEGV);
	count = left;
	return status;
}
int zeDriverGet(uint32_t *answer, void **drivers)
{
	*answer = 1;
	if (drivers)
		drivers[0] = gpus;
	return 0;
}
int zeDeviceGet(void *driver, uint32_t *answer, struct gpu **devices)
{
	for (int at = 0, device; devices && at < (int)*answer && !get(&device, at); at++)
		devices[at] = &gpus[device];
	*answer = count;
	return driver == gpus ? 0 : 0x78000005;
}
int zeDevicePciGetPropertiesExt(struct gpu *gpu, struct pci_properties *found)
{
	sscanf(gpu->pci, "%x:%x:%x.%x", &found->domain, &found->bus, &found->device, &found->function);
	found->generation = found->width = found->bandwidth = -1;
	return found->type == 0x10008 && !found->next ? 0 : 0x78000004;
}
