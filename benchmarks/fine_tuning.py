"""Saves distilgpt2's weights after each round of ten AdamW steps. Runs in the environment of `tests.testbed.fate`.

It takes a folder, the most weights to save of each tensor, and the number of rounds. The text is our licence.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_MODEL = "distilbert/distilgpt2"
_STEPS, _ROWS, _TOKENS = 10, 2, 32


def fine_tune(folder: Path, most: int, rounds: int, case: str) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(_MODEL).train()
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_MODEL)(text, verbose=False).input_ids)
    if case == "frozen":
        _freeze_nine_tenths(list(model.parameters()), most)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-5)
    for number in range(rounds):
        for _ in range(_STEPS):
            batch = torch.stack([tokens[start:][:_TOKENS] for start in torch.randint(len(tokens) - _TOKENS, [_ROWS])])
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        weights = {name: each.detach().flatten()[:most] for name, each in model.named_parameters()}
        np.savez(folder / f"{case}-{number}.npz", **{name: each.numpy() for name, each in weights.items()})
        if case == "float32":  # As in mixed precision. numpy has no such type, so the bits stand for it.
            halves = {name: each.bfloat16().view(torch.uint16).numpy() for name, each in weights.items()}
            np.savez(folder / f"bfloat16-{number}.npz", **halves)


def _freeze_nine_tenths(parameters: list[Any], most: int) -> None:
    room = sum(min(most, each.numel()) for each in parameters) / 10
    for each in reversed(parameters):
        room -= min(most, each.numel())
        each.requires_grad = room >= 0


if __name__ == "__main__":
    for each_case in "float32", "frozen":
        fine_tune(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), each_case)
