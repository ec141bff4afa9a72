"""Between the script's tensors and flat ones on the CPU, which are all that the other modules see."""

from collections.abc import Sequence

import numpy as np
import torch

from federation.codec.libraries.numpy import Array


def check_plain(call: str, *tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            kinds = {"nested": tensor.is_nested, "quantized": tensor.is_quantized, "meta": tensor.is_meta}
            kind = next((kind for kind in kinds if kinds[kind]), str(tensor.layout).removeprefix("torch."))
            raise NotImplementedError(f"the fedbus backend has no {call} of {kind} tensors")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"the tensors of {call} must have one dtype, not {tensors[0].dtype} and {tensor.dtype}")


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """For the caller's thread, where the copy comes after the kernels that the script has queued on a GPU."""
    return tensor.detach().cpu()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of its indices, so that the ranks need not agree on a memory format."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def bytes_of(data: torch.Tensor) -> Array:
    array: Array = data.view(torch.uint8).numpy()
    return array


def from_bytes(array: Array, dtype: torch.dtype) -> torch.Tensor:
    data = torch.from_numpy(np.require(array, requirements=["C", "W"])).as_strided((len(array),), (1,))
    return data != 0 if dtype == torch.bool else data.view(dtype)


def apart_from(outputs: Sequence[torch.Tensor], pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """A rank's own piece is part of its input, which may lie within an output, and be overwritten before it is read."""
    storages = {output.untyped_storage().data_ptr() for output in outputs if output.is_cpu}
    return [piece.clone() if piece.untyped_storage().data_ptr() in storages else piece for piece in pieces]


def store(output: torch.Tensor, pieces: Sequence[torch.Tensor]) -> None:
    """As with torch's own backends, autograd does not see the change."""
    target = output.data
    if target.is_contiguous() and target.is_cpu:
        for part, piece in zip(target.view(-1).split([len(piece) for piece in pieces]), pieces, strict=True):
            part.copy_(piece)
    else:
        target.copy_(torch.cat(pieces).view(target.shape))
    if target.is_cuda:  # The script may read it on another stream.
        torch.cuda.current_stream(target.device).synchronize()
