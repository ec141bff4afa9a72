"""A backend for `torch.distributed`. Importing it makes `init_process_group("fedbus", init_method="fedbus://")` work.

`group` has torch's interface. It queues each call in one of the `lanes`, and returns its `work`. The `collectives` and
`point_to_point` are made of the exchanges of a `step`, over the one connection that the `world` holds.
"""

import torch.distributed as dist

from federation.integrations.torch import objects, rendezvous
from federation.integrations.torch.group import BACKEND

dist.Backend.register_backend(BACKEND, rendezvous.new_group, extended_api=True, devices=["cpu", "cuda"])
dist.register_rendezvous_handler(BACKEND, rendezvous.find_rank)
objects.guard_torch()
