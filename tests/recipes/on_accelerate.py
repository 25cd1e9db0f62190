import accelerate
import devices
import torch

accelerator = accelerate.Accelerator(cpu=True)
total = accelerator.reduce(torch.tensor(accelerator.process_index), "sum")
devices.report(accelerator.process_index, accelerator.num_processes, [accelerator.local_process_index], total.item())
accelerator.end_training()
