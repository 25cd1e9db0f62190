/* A SPANK plugin that tells each task which GPUs Slurm gave its step on this node, in TRUE_GPUS.
 * It reads Slurm's own list before anything has rewritten it for a task. */
#include <slurm/slurm.h>
#include <slurm/spank.h>

SPANK_PLUGIN(spy, 1)

int slurm_spank_user_init(spank_t spank, int count, char **arguments)
{
	char list[4096] = "";
	uint32_t step = 0;
	spank_get_item(spank, S_JOB_STEPID, &step);
	spank_getenv(spank, step == SLURM_BATCH_SCRIPT ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS", list, sizeof list);
	spank_setenv(spank, "TRUE_GPUS", list, 1);
	return 0;
}
