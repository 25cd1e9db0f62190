/* What the files beside this one believe of Slurm. `make SLURM_SOURCE=DIR` has the compiler check it against that tree,
 * and builds nothing from it. Each message is the name of a declaration. */
#include "config.h"

#include <stddef.h>

/* A plugin would rename the functions that it calls, one of them to a name that spank.h declares otherwise. */
#define __SLURM_XLATOR_H__
#include "src/plugins/gres/gpu/gres_gpu.c"
#include "src/common/spank.c"
#include "src/slurmd/common/xcpuinfo.h"
#include "src/srun/opt.h"

_Static_assert(SLURM_VERSION_NUMBER >> 8 == BUILT_FOR >> 8, "SLURM_VERSION_NUMBER");

#define HAS_TYPE(thing, type) __builtin_types_compatible_p(__typeof__(thing), type)
#define DECLARED(name, type) _Static_assert(HAS_TYPE(name, type), #name)
#define FIELD(whole, field, type, offset) \
	_Static_assert(HAS_TYPE(((whole *) 0)->field, type) && offsetof(whole, field) == offset, #whole "." #field)

DECLARED(opt, slurm_opt_t);
DECLARED(sropt, srun_opt_t);
DECLARED(opt_list, list_t *);
DECLARED(slurm_option_get, char *(slurm_opt_t *, const char *));
DECLARED(slurm_option_isset, bool(slurm_opt_t *, const char *));
DECLARED(slurm_option_set, int(slurm_opt_t *, const char *, const char *, bool));
DECLARED(slurm_xfree, void(void **));
DECLARED(list_for_each, int(list_t *, int (*)(void *, void *), void *));
DECLARED(xcpuinfo_abs_to_mac, int(char *, char **));
DECLARED(gres_use_local_device_index, bool(void));
DECLARED(gres_p_get_devices, list_t *(void));
DECLARED(slurm_conf_get_addr, int(const char *, slurm_addr_t *, uint16_t));
FIELD(gres_device_t, index, int, 0);
FIELD(gres_device_t, alloc, int, 4);
FIELD(gres_device_t, dev_desc.major, uint32_t, 8);
FIELD(gres_device_t, dev_desc.minor, uint32_t, 12);
FIELD(struct spank_handle, job, void *, 24);
FIELD(struct spank_launcher_job_info, step_layout, slurm_step_layout_t *, 16);
