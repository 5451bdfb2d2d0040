"""A cache for `generate` that appends in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


class _Buffer:
    """(B, H, room, D), of which a layer shows the tokens so far as a view."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None
        self.used = 0

    def _continues(self, shown: Tensor, new: Tensor) -> bool:
        """Transformers may have replaced the layer's tensor, as it does to reorder beams."""
        memory = self.memory
        return (
            memory is not None
            and self.used + new.shape[2] <= memory.shape[2]
            and shown.data_ptr() == memory.data_ptr()
            and shown.stride() == memory.stride()
            and shown.shape == (*memory.shape[:2], self.used, memory.shape[3])
            and (torch.is_inference_mode_enabled() or not memory.is_inference())
        )

    def append(self, shown: Tensor, new: Tensor) -> Tensor:
        length = shown.shape[2] if shown.numel() else 0
        end = length + new.shape[2]
        if length and (shown.shape[:2] != new.shape[:2] or shown.shape[3] != new.shape[3]):
            raise ValueError(
                f"Cache: new states have shape {tuple(new.shape)}, "
                f"expected one that continues {tuple(shown.shape)}"
            )
        if self.memory is None or not length or not self._continues(shown, new):
            # An eighth more room costs 9 copies of a token over time, and wastes little.
            self.memory = new.new_empty(*new.shape[:2], end + max(end // 8, 64), new.shape[3])
            if length:
                self.memory.narrow(2, 0, length).copy_(shown)
        self.memory.narrow(2, length, end - length).copy_(new)
        self.used = end
        return self.memory.narrow(2, 0, end)


class _Layer(DynamicLayer):  # type: ignore[misc]
    keys: Tensor
    values: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._buffers = _Buffer(), _Buffer()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Autograd and the compiler need earlier results left as they were.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or key_states.dim() != 4:
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = self._buffers[0].append(self.keys, key_states)
        self.values = self._buffers[1].append(self.values, value_states)
        return self.keys, self.values

    def crop(self, *args: Any, **kwargs: Any) -> None:
        super().crop(*args, **kwargs)
        for buffer in self._buffers:
            buffer.used = min(buffer.used, self.get_seq_length())

    def reset(self) -> None:
        super().reset()
        self._buffers = _Buffer(), _Buffer()


class Cache(DynamicCache):  # type: ignore[misc]
    """Transformers' `DynamicCache`, without its copy of all keys and values for each new token.

    Give it the model's `config`, so that sliding-window layers keep only their window. It appends
    in place under `torch.no_grad()`, as in `generate`.
    """

    def __init__(self, config: Any = None) -> None:
        super().__init__(config=config)
        self.layers: list[Any] = [
            _Layer() if type(layer) is DynamicLayer else layer for layer in self.layers
        ]
        if not self.layers:
            self.layer_class_to_replicate = _Layer
