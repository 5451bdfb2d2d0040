"""A cache for `generate` that appends in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


class _Buffer:
    """(B, H, room, D), of which a layer shows the tokens so far as a view.

    A step of generation runs this with cold caches, so each call into torch counts.
    """

    def __init__(self) -> None:
        self.shown: Tensor | None = None
        self._memory = torch.empty(0)
        self._inference = False

    def append(self, shown: Tensor, new: Tensor) -> Tensor:
        old = shown.shape
        batch, heads, count, width = new.shape
        length = old[2] if len(old) == 4 else 0
        if length and old != (batch, heads, length, width):
            raise ValueError(
                f"Cache: new states have shape {tuple(new.shape)}, "
                f"expected one that continues {tuple(old)}"
            )
        end = length + count
        inference = torch.is_inference_mode_enabled()
        # Transformers may have replaced the layer's tensor, as it does to reorder beams.
        if (
            shown is not self.shown
            or not length
            or end > self._memory.shape[2]
            or self._inference != inference
        ):
            # An eighth more room costs 9 copies of a token over time, and wastes little.
            self._memory = new.new_empty(batch, heads, end + max(end // 8, 64), width)
            self._inference = inference
            if length:
                self._memory.narrow(2, 0, length).copy_(shown)
        self._memory.narrow(2, length, count).copy_(new)
        self.shown = self._memory.narrow(2, 0, end)
        return self.shown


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
        in_place = self.keys is self._buffers[0].shown and self.values is self._buffers[1].shown
        super().crop(*args, **kwargs)
        if in_place:
            self._buffers[0].shown, self._buffers[1].shown = self.keys, self.values

    def reset(self) -> None:
        super().reset()
        self._buffers = _Buffer(), _Buffer()


class Cache(DynamicCache):  # type: ignore[misc]
    """Transformers' `DynamicCache`, without its copy of all keys and values for each new token.

    Give it the model's `config`, so that sliding-window layers keep only their window. It appends
    in place under `torch.no_grad()`, as in `generate`.
    """

    def __init__(self, config: Any = None, **options: Any) -> None:
        super().__init__(config=config, **options)
        self.layers: list[Any] = [
            _Layer() if type(layer) is DynamicLayer and not layer.is_initialized else layer
            for layer in self.layers
        ]
        if not self.layers:
            self.layer_class_to_replicate = _Layer
