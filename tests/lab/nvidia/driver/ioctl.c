/* The requests on the driver's device files. A request that is not named here succeeds, and changes nothing. */
#include "driver.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "class/cl0080.h"
#include "class/cl00de.h"
#include "class/cl900e.h"
#include "nv-ioctl.h"
#include "nv-unix-nvos-params-wrappers.h"
#include "nv_escape.h"

/* What this process has allocated. Objects form a tree, and each one below a device belongs to that GPU. */
static struct object {
	NvHandle handle, client;
	NvU32 class;
	struct gpu *gpu;
} objects[65536];
static int object_count;

static struct object find_object(NvHandle handle)
{
	for (int at = object_count - 1; at >= 0; at--)
		if (objects[at].handle == handle)
			return objects[at];
	return (struct object){0};
}

static void add_object(struct object object)
{
	objects[__sync_fetch_and_add(&object_count, 1) % COUNT(objects)] = object;
}

/* An MPS client also uses its server's handles, so each process counts from a number of its own. */
static NvHandle new_handle(void)
{
	static NvHandle count;
	return 0xc1000000 + (getpid() << 12 & 0xffffff) + ++count;
}

static bool is_mps_client(NvHandle client)
{
	for (int at = 0; at < object_count; at++)
		if (objects[at].class == MPS_COMPUTE && objects[at].client == client)
			return true;
	return false;
}

static void allocate(NVOS21_PARAMETERS *request)
{
	struct gpu *gpu = find_object(request->hObjectParent).gpu;
	if (request->hClass == NV01_DEVICE_0)
		gpu = &gpus[((NV0080_ALLOC_PARAMETERS *) request->pAllocParms)->deviceId];
	if (!request->hObjectNew)
		request->hObjectNew = new_handle();
	add_object((struct object){request->hObjectNew, request->hRoot, request->hClass, gpu});
	LOG("allocate class %x below %x\n", request->hClass, request->hObjectParent);
	if (!gpu)
		return;

	hold(gpu, request->hClass);
	/* An MPS client's mark belongs to no GPU. The driver lists it on each GPU for which that client has a device. */
	if (request->hClass == NV01_DEVICE_0 && is_mps_client(request->hRoot))
		hold(gpu, MPS_COMPUTE);
	if (request->hClass == gpu->model->channel_class)
		add_channel(request->pAllocParms);
}

static void list_cards(nv_ioctl_card_info_t *cards, size_t size)
{
	memset(cards, 0, size);
	for (int at = 0; at < gpu_count; at++) {
		const struct gpu *gpu = &gpus[at];
		cards[at] = (nv_ioctl_card_info_t){
			.valid = true,
			.pci_info = {gpu->domain, gpu->bus, gpu->slot, 0, NVIDIA_PCI_VENDOR, gpu->model->pci_device},
			.gpu_id = gpu->id,
			.reg_size = 1 << 24,
			.fb_size = 1L << 37,
			.minor_number = gpu->minor,
		};
	}
}

static int answer(int fd, unsigned number, void *parameters, size_t size)
{
	LOG("request %x\n", number);
	switch (number) {
	case NV_ESC_CHECK_VERSION_STR: {
		nv_ioctl_rm_api_version_t *version = parameters;
		version->reply = NV_RM_API_VERSION_REPLY_RECOGNIZED;
		strcpy(version->versionString, DRIVER_VERSION);
		return 0;
	}
	case NV_ESC_CARD_INFO:
		list_cards(parameters, size);
		return 0;
	case NV_ESC_ALLOC_OS_EVENT: {
		/* The library polls this descriptor, and no event ever comes. */
		int quiet = eventfd(0, EFD_CLOEXEC);
		dup3(quiet, fd, O_CLOEXEC);
		return close(quiet);
	}
	case NV_ESC_RM_ALLOC:
		/* The request has two forms, which begin alike. */
		allocate(parameters);
		if (size == sizeof(NVOS21_PARAMETERS))
			((NVOS21_PARAMETERS *) parameters)->status = NV_OK;
		else
			((NVOS64_PARAMETERS *) parameters)->status = NV_OK;
		return 0;
	case NV_ESC_RM_DUP_OBJECT: {
		/* An MPS client takes over its server's channel group in this way. */
		NVOS55_PARAMETERS *copy = parameters;
		add_object((struct object){copy->hObject, copy->hClient, 0, find_object(copy->hParent).gpu});
		return 0;
	}
	case NV_ESC_RM_MAP_MEMORY: {
		nv_ioctl_nvos33_parameters_with_fd *mapping = parameters;
		struct object memory = find_object(mapping->params.hMemory);
		return memory.class == RM_USER_SHARED_DATA && memory.gpu ? write_utilization(memory.gpu, mapping->fd) : 0;
	}
	case NV_ESC_RM_CONTROL: {
		NVOS54_PARAMETERS *control = parameters;
		control->status = answer_control(control->cmd, control->params, find_object(control->hObject).gpu);
		return 0;
	}
	}
	return 0;
}

INTERPOSED int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	va_start(rest, request);
	void *parameters = va_arg(rest, void *);
	va_end(rest);

	/* Unified memory needs no answer. Its requests have no type. */
	if (device_behind(fd) == UVM_DEVICE && _IOC_TYPE(request) == 0)
		return 0;
	if (device_behind(fd) != NOT_OURS && _IOC_TYPE(request) == NV_IOCTL_MAGIC)
		return answer(fd, _IOC_NR(request), parameters, _IOC_SIZE(request));
	return syscall(SYS_ioctl, fd, request, parameters);
}
