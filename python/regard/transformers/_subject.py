"""A Transformers model, as `regard.inspect` needs it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from regard._report.subjects import Observer
from regard.transformers._attention import watcher

_CROSS_ATTENTION = re.compile(r"cross_?att|EncDecAttention|encoder_attn", re.IGNORECASE)


def _is_cross_attention(module: Module, path: str) -> bool:
    """Its keys are of another text, which may happen to be as long."""
    named = _CROSS_ATTENTION.search(f"{path} {type(module).__name__}")
    return bool(named or getattr(module, "is_cross_attention", False))


def _layer_number(module: Module, path: str) -> int:
    """In a hybrid model not every layer has attention."""
    own = getattr(module, "layer_idx", None)
    listed = re.search(r"\.(\d+)\.", f".{path}.")
    return own if isinstance(own, int) else int(listed[1]) if listed else 0


class TransformersSubject:
    """Of an encoder-decoder, the encoder."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.name = model.name_or_path or type(model).__name__
        self._paths = {module: path for path, module in self._model.named_modules()}
        self._is_part = self._model is not model
        if self._is_part:
            self.name += " (encoder)"
        self.generates = not self._is_part and model.can_generate()
        limits = [
            getattr(model.config.get_text_config(), "max_position_embeddings", None),
            getattr(tokenizer, "model_max_length", None),
        ]
        self.window = min((limit for limit in limits if limit), default=2**31)
        self.tokenizer = None
        if tokenizer is not None:
            backend = getattr(tokenizer, "backend_tokenizer", None)
            if backend is None:
                raise TypeError("inspect: the tokenizer gives no offsets, expected a fast one")
            self.tokenizer = tokenizers.Tokenizer.from_str(backend.to_str())
            self.tokenizer.encode_special_tokens = backend.encode_special_tokens
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()

    def _run(self, model: Any, ids: Any, watch: Callable[..., None], **options: Any) -> Any:
        inputs = ids if isinstance(ids, Mapping) else {"input_ids": torch.tensor([ids])}
        if self._is_part:
            inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
        last = -1

        def watch_layers(module: Module, q: Tensor, k: Tensor, *others: Any) -> None:
            nonlocal last
            path = self._paths.get(module, "")
            if q.shape[2] == k.shape[2] and not _is_cross_attention(module, path):
                # Layers that share a module, or that follow another stack, are counted on.
                last = max(_layer_number(module, path), last + 1)
                watch(last, q, k, *others)

        modes = [(module, module.training) for module in model.modules()]
        token = watcher.set(watch_layers)
        try:
            with torch.no_grad():
                return model.eval()(**inputs, **options)
        finally:
            watcher.reset(token)
            for module, training in modes:
                module.training = training

    def observe(self, ids: Any, observer: Observer) -> None:
        def watch(layer: int, q: Tensor, k: Tensor, options: dict[str, Any], _out: Tensor) -> None:
            if len(q) != 1:
                raise ValueError(f"inspect: attention has a batch of {len(q)}, expected one input")
            arrays = {name: options[name] for name in ("mask", "bias")}
            firsts = {name: x[0] for name, x in arrays.items() if x is not None and x.dim() == 4}
            observer(layer, q[0], k[0], options | firsts)

        self._run(self._model.base_model, ids, watch)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        def watch(layer: int, _q: Tensor, _k: Tensor, _options: Any, out: Tensor) -> None:
            if layer == silenced[0]:
                out[:, :, silenced[1]] = 0

        if self.generates:
            labels = ids["input_ids"] if isinstance(ids, Mapping) else torch.tensor([ids])
            return float(self._run(self._model, ids, watch, labels=labels).loss)
        states = self._run(self._model.base_model, ids, watch)[0]
        embedding: NDArray[Any] = states[0].float().mean(0).numpy()
        return embedding
