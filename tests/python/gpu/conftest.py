"""These tests run in the software model, which takes CPU tensors for a GPU's. With
REGARD_TEST_GPU=1 they run on real hardware."""

import os

import pytest
import torch

from regard import _core
from regard._torch import gpu, tensors


class _Never(torch.Tensor):
    """In the place of the type whose tensors C++ reads as the host's."""


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setenv("REGARD_CUDA", "1")
    if os.environ.get("REGARD_TEST_GPU"):
        yield torch.device("cuda", 0)
        return
    import modelled_gpu

    monkeypatch.setattr(_core, "cuda_stream", modelled_gpu.cuda_stream)
    monkeypatch.setattr(gpu, "holds", lambda x: x.is_cpu)
    monkeypatch.setattr(gpu, "_stream_of", lambda _: 0)
    monkeypatch.setattr(gpu, "_is_ampere_or_later", lambda _: True)
    tensors.register(_Never)
    yield torch.device("cpu")
    tensors.register(torch.Tensor)
