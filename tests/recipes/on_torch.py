import os

import devices
import torch


def train():
    torch.distributed.init_process_group()
    rank = torch.distributed.get_rank()
    total = torch.tensor(rank)
    torch.distributed.all_reduce(total)
    devices.report(rank, torch.distributed.get_world_size(), [int(os.environ["LOCAL_RANK"])], total.item())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train()
