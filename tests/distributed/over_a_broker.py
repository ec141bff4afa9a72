"""Trains twice, with a rank for each party file in the arguments. Prints each rank's weights."""

import json
import os
import sys

import torch
import torch.distributed as dist

from tests.distributed.ranks import Rank, join


def train(file):
    os.environ["FEDBUS_CONFIG"] = file
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300_000, 1, bias=False))
    model(torch.full([300_000], dist.get_rank() + 1.0)).backward()
    dist.all_gather_object(gradients := [None] * dist.get_world_size(), model.module.weight.grad.unique().tolist())
    dist.destroy_process_group()
    return gradients


if __name__ == "__main__":
    ranks = [Rank(lambda file=file: [train(file), train(file)]) for file in sys.argv[1:]]
    print(json.dumps([each.result() for each in ranks]))
