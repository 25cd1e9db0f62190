/* A SPANK plugin that runs before ours. It tells each task, in TRUE_GPUS, which GPUs Slurm gave its step on this node,
 * from Slurm's own list before anything has rewritten it for a task. TRUE_CPUS has the step's CPUs.
 * Variables of the job make it play other parts. */
#include <slurm/slurm.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

SPANK_PLUGIN(spy, 1)

/* From slurmstepd: turns Slurm's numbers for cores into the kernel's CPUs. */
int xcpuinfo_abs_to_mac(char *cores, char **cpus) __attribute__((weak));

int slurm_spank_user_init(spank_t spank, int count, char **arguments)
{
	char list[4096] = "";
	uint32_t step = 0;
	spank_get_item(spank, S_JOB_STEPID, &step);
	spank_getenv(spank, step == SLURM_BATCH_SCRIPT ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS", list, sizeof list);
	spank_setenv(spank, "TRUE_GPUS", list, 1);

	char *cores, *cpus;
	if (!spank_get_item(spank, S_STEP_ALLOC_CORES, &cores) && !xcpuinfo_abs_to_mac(cores, &cpus))
		spank_setenv(spank, "TRUE_CPUS", cpus, 1);
	return 0;
}

static int names_this_task(spank_t spank, const char *variable)
{
	char value[16];
	uint32_t rank = 0;
	spank_get_item(spank, S_TASK_GLOBAL_ID, &rank);
	return !spank_getenv(spank, variable, value, sizeof value) && atoi(value) == rank;
}

int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
	char node[64] = "", step[16] = "", text[128];
	uint32_t tasks = 0;
	int local_rank = 0;
	spank_getenv(spank, "SLURMD_NODENAME", node, sizeof node);
	spank_getenv(spank, "SLURM_STEP_ID", step, sizeof step);
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	spank_get_item(spank, S_TASK_ID, &local_rank);

	/* This task goes on only after a peer on its node has begun its job-report, or has clearly been waiting for it. */
	if (names_this_task(spank, "SLURM_LAB_LATE") && tasks > 1) {
		snprintf(text, sizeof text, "report.begun.%s.%s", node, step);
		for (int tick = 0; access(text, F_OK) && tick < 450; tick++)
			usleep(10000);
		if (access(text, F_OK))
			spank_setenv(spank, "WAS_AWAITED", "1", 1);
	}
	if (names_this_task(spank, "SLURM_LAB_DIES")) {
		FILE *report = fopen("report.died", "a");
		fprintf(report, "died on %s\n", node);
		fclose(report);
		_exit(1);
	}
	/* What pyxis and enroot's hook give each task in a PyTorch image. */
	if (!spank_getenv(spank, "SLURM_LAB_IMAGE", text, sizeof text)) {
		snprintf(text, sizeof text, "%d", local_rank);
		spank_setenv(spank, "LOCAL_RANK", text, 0);
		spank_setenv(spank, "MASTER_ADDR", "n1", 0);
		spank_setenv(spank, "MASTER_PORT", "61000", 0);
	}
	return 0;
}
