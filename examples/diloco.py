"""Sites train one model in the style of DiLoCo: each takes many steps alone, and they share only where those led.

    fedbus init sites --parties site:1,site:2,site:3
    fedbus run sites -- python examples/diloco.py

It needs torch. But for one import and one call, it is a plain `torch.distributed` script. The data is made up: each
site sees the same curve, over a stretch of its own.
"""

import torch
import torch.distributed as dist
from torch import nn

import federation.integrations.torch  # noqa: F401


def loss_on(model: nn.Module, start: float, end: float) -> torch.Tensor:
    points = torch.empty(128, 1).uniform_(start, end)
    return nn.functional.mse_loss(model(points), points.sin())


def train(rounds: int = 30, inner_steps: int = 20) -> nn.Module:
    rank, sites = dist.get_rank(), dist.get_world_size()
    start = -3 + 2 * rank / max(1, sites - 1)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    shared = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(shared, src=0)
    inner = torch.optim.AdamW(model.parameters(), lr=0.001)
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True)

    nn.utils.vector_to_parameters(shared.clone(), model.parameters())
    for number in range(1, rounds + 1):
        for _ in range(inner_steps):
            inner.zero_grad()
            loss_on(model, start, start + 4).backward()
            inner.step()
        # The way back to the shared weights, averaged over the sites, is the outer optimizer's gradient.
        shared.grad = shared - nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_reduce(shared.grad)
        shared.grad /= sites
        outer.step()
        nn.utils.vector_to_parameters(shared.clone(), model.parameters())
        if rank == 0 and (number == 1 or number % 10 == 0):
            print(f"round {number}: loss {loss_on(model, -3, 3).item():.4f} over the whole curve", flush=True)
    return model


if __name__ == "__main__":
    dist.init_process_group("fedbus", init_method="fedbus://")
    train()
    dist.destroy_process_group()
