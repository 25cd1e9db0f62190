/* The control commands, with which the libraries ask for facts. A command that is not named here succeeds, and leaves
 * its parameters as they came. Sizes of memory are made up. */
#include "driver.h"

#include "class/cl2080.h"
#include "ctrl/ctrl0000/ctrl0000client.h"
#include "ctrl/ctrl0000/ctrl0000gpu.h"
#include "ctrl/ctrl0000/ctrl0000system.h"
#include "ctrl/ctrl0080.h"
#include "ctrl/ctrl2080.h"

#define KIB_OF_MEMORY (16 << 20)
#define COPY_ENGINES 4
#define BINARY_UUID 2

static unsigned graphics_fact(const struct model *model, unsigned index)
{
	switch (index) {
	case NV0080_CTRL_GR_INFO_INDEX_SM_VERSION: return model->sm_version;
	case NV0080_CTRL_GR_INFO_INDEX_SHADER_PIPE_COUNT: return model->gpcs;
	case NV0080_CTRL_GR_INFO_INDEX_SHADER_PIPE_SUB_COUNT: return model->gpcs * model->tpcs;
	case NV0080_CTRL_GR_INFO_INDEX_THREAD_STACK_SCALING_FACTOR: return 4096;
	case NV0080_CTRL_GR_INFO_INDEX_SM_REG_BANK_COUNT: return 512;
	case NV0080_CTRL_GR_INFO_INDEX_SM_REG_BANK_REG_COUNT: return 128;
	case NV0080_CTRL_GR_INFO_INDEX_MAX_WARPS_PER_SM: return 64;
	case NV0080_CTRL_GR_INFO_INDEX_MAX_THREADS_PER_WARP: return 32;
	case NV0080_CTRL_GR_INFO_INDEX_MAX_SP_PER_SM: return 4;
	case NV0080_CTRL_GR_INFO_INDEX_LITTER_NUM_GPCS: return 8;
	case NV0080_CTRL_GR_INFO_INDEX_LITTER_NUM_TPC_PER_GPC: return 8;
	case NV0080_CTRL_GR_INFO_INDEX_LITTER_NUM_SM_PER_TPC: return 2;
	case NV0080_CTRL_GR_INFO_INDEX_MAX_SUBCONTEXT_COUNT: return 64;
	case NV0080_CTRL_GR_INFO_INDEX_MAX_PER_ENGINE_SUBCONTEXT_COUNT: return 64;
	case NV0080_CTRL_GR_INFO_INDEX_GPU_CORE_COUNT: return 6912;
	}
	return 0;
}

static unsigned memory_fact(unsigned index)
{
	switch (index) {
	case NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE:
	case NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE:
	case NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE:
	case NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE:
	case NV2080_CTRL_FB_INFO_INDEX_BAR1_SIZE: return KIB_OF_MEMORY;
	case NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE: return KIB_OF_MEMORY - (1 << 20);
	case NV2080_CTRL_FB_INFO_INDEX_BUS_WIDTH: return 5120;
	case NV2080_CTRL_FB_INFO_INDEX_L2CACHE_SIZE: return 40 << 20;
	case NV2080_CTRL_FB_INFO_INDEX_PARTITION_COUNT:
	case NV2080_CTRL_FB_INFO_INDEX_FBP_COUNT: return 10;
	case NV2080_CTRL_FB_INFO_INDEX_LTC_COUNT: return 20;
	case NV2080_CTRL_FB_INFO_INDEX_LTS_COUNT: return 80;
	}
	return 0;
}

static void fill_bus_facts(const struct gpu *gpu, NV2080_CTRL_BUS_INFO *facts, unsigned count)
{
	for (NV2080_CTRL_BUS_INFO *fact = facts; fact < facts + count; fact++)
		switch (fact->index) {
		case NV2080_CTRL_BUS_INFO_INDEX_TYPE: fact->data = NV2080_CTRL_BUS_INFO_TYPE_PCI_EXPRESS; break;
		case NV2080_CTRL_BUS_INFO_INDEX_DOMAIN_NUMBER: fact->data = gpu->domain; break;
		case NV2080_CTRL_BUS_INFO_INDEX_BUS_NUMBER: fact->data = gpu->bus; break;
		case NV2080_CTRL_BUS_INFO_INDEX_DEVICE_NUMBER: fact->data = gpu->slot; break;
		default: fact->data = 0;
		}
}

/* Returns the UUID's length. */
static unsigned write_uuid(const struct gpu *gpu, NvU32 flags, NvU8 *to)
{
	if (flags & BINARY_UUID) {
		memcpy(to, gpu->uuid, sizeof gpu->uuid);
		return sizeof gpu->uuid;
	}
	strcpy((char *) to, gpu->uuid_text);
	return strlen(gpu->uuid_text) + 1;
}

/* The classes of object that a process may allocate on the GPU. Returns their number; `to` may be null. */
static unsigned list_classes(const struct model *model, NvU32 *to)
{
	const NvU32 classes[] = {
		0x80, 0x2080, /* device and subdevice */
		0x90f1, 0xa06c, 0x9067, /* address space, channel group and context share */
		0x50a0, 0xc461, 0x900e, /* virtual memory, doorbell and MPS */
		model->channel_class, model->copy_class, model->compute_class, model->usermode_class, model->other_class,
	};
	if (to)
		memcpy(to, classes, sizeof classes);
	return COUNT(classes);
}

/* Two multiprocessors for each texture processing cluster, taken from the graphics processing clusters in turn. */
static void list_multiprocessors(const struct model *model, NV2080_CTRL_GR_GET_GLOBAL_SM_ORDER_PARAMS *p)
{
	p->numTpc = model->gpcs * model->tpcs;
	p->numSm = 2 * p->numTpc;
	for (unsigned sm = 0; sm < p->numSm; sm++) {
		unsigned tpc = sm / 2;
		p->globalSmId[sm].gpcId = p->globalSmId[sm].virtualGpcId = tpc % model->gpcs;
		p->globalSmId[sm].localTpcId = p->globalSmId[sm].migratableTpcId = tpc / model->gpcs;
		p->globalSmId[sm].localSmId = sm % 2;
		p->globalSmId[sm].globalTpcId = tpc;
	}
}

/* Starts the answer to a command, with its parameters in `p`. The end of each answer returns a status. */
#define COMMAND(class, name) \
	case class##_CTRL_CMD_##name: \
		for (class##_CTRL_##name##_PARAMS *p = parameters;;)

/* The commands for the whole driver. */
static NvU32 about_the_driver(NvU32 command, void *parameters)
{
	struct gpu *gpu;
	switch (command) {
	COMMAND(NV0000, SYSTEM_GET_BUILD_VERSION) {
		p->sizeOfStrings = 64;
		if (p->pDriverVersionBuffer) {
			strcpy(p->pDriverVersionBuffer, DRIVER_VERSION);
			strcpy(p->pVersionBuffer, "rel/gpu_drv/r550/r550_00");
			strcpy(p->pTitleBuffer, "stand-in");
		}
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_PROBED_IDS) {
		/* An ID of all ones ends a list. */
		memset(p, 0xff, sizeof *p);
		for (int at = 0; at < gpu_count; at++)
			p->gpuIds[at] = gpus[at].id;
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_ATTACHED_IDS) {
		/* As with nvidia-persistenced, all GPUs are attached, whoever asks. */
		memset(p, 0xff, sizeof *p);
		for (int at = 0; at < gpu_count; at++)
			p->gpuIds[at] = gpus[at].id;
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_ACTIVE_DEVICE_IDS) {
		p->numDevices = gpu_count;
		for (int at = 0; at < gpu_count; at++)
			p->devices[at] = (NV0000_CTRL_GPU_ACTIVE_DEVICE){gpus[at].id, ~0u, ~0u};
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_ID_INFO) {
		if (!(gpu = gpu_with_id(p->gpuId)))
			return NV_ERR_INVALID_ARGUMENT;
		p->deviceInstance = p->gpuInstance = gpu - gpus;
		p->boardId = gpu->id;
		p->numaId = -1;
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_ID_INFO_V2) {
		if (!(gpu = gpu_with_id(p->gpuId)))
			return NV_ERR_INVALID_ARGUMENT;
		p->deviceInstance = p->gpuInstance = gpu - gpus;
		p->boardId = gpu->id;
		p->numaId = -1;
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_PCI_INFO) {
		if (!(gpu = gpu_with_id(p->gpuId)))
			return NV_ERR_INVALID_ARGUMENT;
		p->domain = gpu->domain;
		p->bus = gpu->bus;
		p->slot = gpu->slot;
		return NV_OK;
	}
	COMMAND(NV0000, GPU_GET_UUID_FROM_GPU_ID) {
		if (!(gpu = gpu_with_id(p->gpuId)))
			return NV_ERR_INVALID_ARGUMENT;
		p->uuidStrLen = write_uuid(gpu, p->flags, p->gpuUuid);
		return NV_OK;
	}
	COMMAND(NV0000, CLIENT_GET_ADDR_SPACE_TYPE) {
		p->addrSpaceType = NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_REGMEM;
		return NV_OK;
	}
	}
	LOG("no answer to command %x\n", command);
	return NV_OK;
}

/* The commands for one GPU. */
static NvU32 about_a_gpu(NvU32 command, void *parameters, const struct gpu *gpu)
{
	const struct model *model = gpu->model;
	switch (command) {
	COMMAND(NV0080, GPU_GET_NUM_SUBDEVICES) {
		p->numSubDevices = 1;
		return NV_OK;
	}
	COMMAND(NV0080, GPU_GET_CLASSLIST) {
		p->numClasses = list_classes(model, p->classList);
		return NV_OK;
	}
	COMMAND(NV0080, GPU_GET_CLASSLIST_V2) {
		p->numClasses = list_classes(model, p->classList);
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_ID) {
		p->gpuId = gpu->id;
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_GID_INFO) {
		p->length = write_uuid(gpu, p->flags, p->data);
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_NAME_STRING) {
		strcpy((char *) p->gpuNameString.ascii, gpu->name);
		return NV_OK;
	}
	COMMAND(NV2080, MC_GET_ARCH_INFO) {
		p->architecture = model->architecture;
		p->implementation = model->implementation;
		p->revision = 0xa1;
		return NV_OK;
	}
	COMMAND(NV2080, BUS_GET_INFO) {
		fill_bus_facts(gpu, p->busInfoList, p->busInfoListSize);
		return NV_OK;
	}
	COMMAND(NV2080, BUS_GET_INFO_V2) {
		fill_bus_facts(gpu, p->busInfoList, p->busInfoListSize);
		return NV_OK;
	}
	COMMAND(NV2080, BUS_GET_PCI_INFO) {
		p->pciDeviceId = model->pci_device << 16 | NVIDIA_PCI_VENDOR;
		return NV_OK;
	}
	COMMAND(NV2080, GR_GET_INFO) {
		NV2080_CTRL_GR_INFO *facts = p->grInfoList;
		for (unsigned at = 0; at < p->grInfoListSize; at++)
			facts[at].data = graphics_fact(model, facts[at].index);
		return NV_OK;
	}
	COMMAND(NV2080, GR_GET_GPC_MASK) {
		p->gpcMask = (1 << model->gpcs) - 1;
		return NV_OK;
	}
	COMMAND(NV2080, GR_GET_TPC_MASK) {
		p->tpcMask = (1 << model->tpcs) - 1;
		return NV_OK;
	}
	COMMAND(NV2080, GR_GET_GLOBAL_SM_ORDER) {
		list_multiprocessors(model, p);
		return NV_OK;
	}
	COMMAND(NV2080, CE_GET_ALL_CAPS) {
		/* The first two copy engines belong to the graphics engine. The bits are those of ctrl2080ce.h. */
		p->present = (1 << COPY_ENGINES) - 1;
		for (int engine = 0; engine < COPY_ENGINES; engine++) {
			p->capsTbl[engine][0] = engine < 2 ? 0xe3 : 0xec;
			p->capsTbl[engine][1] = 3;
		}
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_ENGINES_V2) {
		p->engineCount = 1 + COPY_ENGINES;
		p->engineList[0] = NV2080_ENGINE_TYPE_GRAPHICS;
		for (int engine = 0; engine < COPY_ENGINES; engine++)
			p->engineList[1 + engine] = NV2080_ENGINE_TYPE_COPY0 + engine;
		return NV_OK;
	}
	COMMAND(NV2080, FB_GET_INFO_V2) {
		for (unsigned at = 0; at < p->fbInfoListSize; at++)
			p->fbInfoList[at].data = memory_fact(p->fbInfoList[at].index);
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_PIDS) {
		p->pidTblCount = list_holders(gpu, p->id, p->pidTbl, NV2080_CTRL_GPU_GET_PIDS_MAX_COUNT);
		return NV_OK;
	}
	COMMAND(NV2080, GPU_GET_PID_INFO) {
		for (unsigned at = 0; at < p->pidInfoListCount; at++) {
			p->pidInfoList[at].result = NV_OK;
			p->pidInfoList[at].data.vidMemUsage.memPrivate = 414 << 20;
		}
		return NV_OK;
	}
	}
	return about_the_driver(command, parameters);
}

NvU32 answer_control(NvU32 command, void *parameters, struct gpu *gpu)
{
	return gpu ? about_a_gpu(command, parameters, gpu) : about_the_driver(command, parameters);
}
