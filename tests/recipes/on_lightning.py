from unittest import mock

import devices
import lightning
import torch
from lightning.pytorch.accelerators import CUDAAccelerator

with mock.patch("torch.cuda.device_count", devices.count):
    gpus = CUDAAccelerator.get_parallel_devices(CUDAAccelerator.parse_devices(4))


class Model(lightning.LightningModule):
    def predict_step(self, batch):
        total = self.trainer.strategy.reduce(torch.tensor(self.global_rank), reduce_op="sum")
        devices.report(self.global_rank, self.trainer.world_size, [gpus[self.local_rank].index], total.item())


trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=4, num_nodes=2, logger=False, enable_progress_bar=False
)
trainer.predict(Model(), [0])
