/* The GPUs of the lab's node, read from the files that the real driver would write. */
#include "driver.h"

#include <glob.h>

static const struct model ampere = {
	.pci_device = 0x20b2, .architecture = 0x170, .implementation = 0, .sm_version = 0x802, .gpcs = 7, .tpcs = 8,
	.channel_class = 0xc56f, .copy_class = 0xc6b5, .compute_class = 0xc6c0, .usermode_class = 0xc561, .other_class = 0xc637,
};
static const struct model turing = {
	.pci_device = 0x1eb8, .architecture = 0x160, .implementation = 4, .sm_version = 0x705, .gpcs = 5, .tpcs = 4,
	.channel_class = 0xc46f, .copy_class = 0xc5b5, .compute_class = 0xc5c0, .usermode_class = 0xc361, .other_class = 0xc597,
};

struct gpu gpus[32];
int gpu_count;

static void parse_uuid(struct gpu *gpu)
{
	const char *digits = gpu->uuid_text + strlen("GPU-");
	for (size_t at = 0; at < sizeof gpu->uuid; at++, digits += 2) {
		if (*digits == '-')
			digits++;
		sscanf(digits, "%2hhx", &gpu->uuid[at]);
	}
}

static void read_gpu(const char *path, struct gpu *gpu)
{
	char line[200];
	FILE *file = fopen(path, "r");
	while (file && fgets(line, sizeof line, file)) {
		sscanf(line, "Model: %63[^\n]", gpu->name);
		sscanf(line, "GPU UUID: %47s", gpu->uuid_text);
		sscanf(line, "Bus Location: %x:%x:%x", &gpu->domain, &gpu->bus, &gpu->slot);
		sscanf(line, "Device Minor: %u", &gpu->minor);
	}
	if (file)
		fclose(file);
	parse_uuid(gpu);
	gpu->id = gpu->domain << 16 | gpu->bus << 8 | gpu->slot;
	gpu->model = strstr(gpu->name, "T4") ? &turing : &ampere;
}

static int by_minor(const void *one, const void *other)
{
	return (int) ((const struct gpu *) one)->minor - (int) ((const struct gpu *) other)->minor;
}

void read_gpus(void)
{
	glob_t found;
	char pattern[256];
	snprintf(pattern, sizeof pattern, "%s/*/information", getenv("NVIDIA_LAB_GPUS") ?: "/proc/driver/nvidia/gpus");
	if (gpu_count || glob(pattern, 0, NULL, &found))
		return;
	for (size_t at = 0; at < found.gl_pathc && at < COUNT(gpus); at++)
		read_gpu(found.gl_pathv[at], &gpus[gpu_count++]);
	globfree(&found);
	/* The driver lists GPUs as it probed them, which is also how it numbers their minors. PCI order is the libraries' work. */
	qsort(gpus, gpu_count, sizeof *gpus, by_minor);
}

struct gpu *gpu_with_id(unsigned id)
{
	for (int at = 0; at < gpu_count; at++)
		if (gpus[at].id == id)
			return &gpus[at];
	return NULL;
}
