"""Runs the recipe in `recipe.py`, and prints what its tasks did."""

import runpy

import submitit


def train():
    import on_torch

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    on_torch.train()


job = runpy.run_path("recipe.py", {"submitit": submitit, "train": train})["job"]
job.results()
print(job.stdout())
