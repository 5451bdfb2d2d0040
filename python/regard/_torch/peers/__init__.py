"""What `regard bench` compares with."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def start_torch(threads: int) -> str:
    """Returns its version."""
    torch.set_num_threads(threads)
    return torch.__version__


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A training step. `inputs` are q, k, v and the output's gradient."""
    out = forward()
    return out.detach(), *torch.autograd.grad(out, inputs[:3], inputs[3])
