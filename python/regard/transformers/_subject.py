"""A Transformers model, as `regard.inspect` needs it."""

from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from regard._model.settings import warn
from regard._report.subjects import Observer
from regard.transformers._attention import watcher
from regard.transformers._layers import Layers


class TransformersSubject:
    """Of an encoder-decoder, the encoder."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.name = model.name_or_path or type(model).__name__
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
        if tokenizer is not None and model.main_input_name == "input_ids":
            backend = getattr(tokenizer, "backend_tokenizer", None)
            if backend is None:
                raise TypeError("inspect: the tokenizer gives no offsets, expected a fast one")
            self.tokenizer = tokenizers.Tokenizer.from_str(backend.to_str())
            self.tokenizer.encode_special_tokens = backend.encode_special_tokens
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()

    def _run(self, model: Any, ids: Any, watch: Callable[..., None], **options: Any) -> Any:
        given = ids if isinstance(ids, Mapping) else {"input_ids": torch.tensor([ids])}
        if given.get("past_key_values") is not None:
            raise ValueError("inspect: the inputs have past_key_values, expected a whole input")
        left_out = ("labels", "decoder_") if self._is_part else ("labels",)
        inputs = {name: x for name, x in given.items() if not name.startswith(left_out)}
        layers = Layers(model)

        def watch_layers(module: Module, q: Tensor, k: Tensor, *others: Any) -> None:
            if layers.is_cross_attention(module):
                return
            if q.shape[2] == k.shape[2]:
                watch(layers.number(module), q, k, *others)
            else:
                warn(["inspect: attention whose keys are not the input's own tokens is left out"])

        modes = [(module, module.training) for module in model.modules()]
        token = watcher.set(watch_layers)
        try:
            with torch.no_grad(), layers.following():
                return model.eval()(**inputs, **options)
        finally:
            watcher.reset(token)
            for module, training in modes:
                module.training = training

    def observe(self, ids: Any, observer: Observer) -> None:
        seen: set[int] = set()

        def watch(layer: int, q: Tensor, k: Tensor, options: dict[str, Any], _out: Tensor) -> None:
            if len(q) != 1:
                raise ValueError(f"inspect: attention has a batch of {len(q)}, expected one input")
            arrays = {name: options[name] for name in ("mask", "bias")}
            firsts = {name: x[0] for name, x in arrays.items() if x is not None and x.dim() == 4}
            if layer not in seen:  # A layer may apply its weights to several values.
                seen.add(layer)
                observer(layer, q[0], k[0], options | firsts)

        self._run(self._model.base_model, ids, watch)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        def watch(layer: int, _q: Tensor, _k: Tensor, _options: Any, out: Tensor) -> None:
            if layer == silenced[0]:
                out[:, :, silenced[1]] = 0

        if self.generates:
            labels = ids.get("input_ids") if isinstance(ids, Mapping) else torch.tensor([ids])
            if labels is None:
                raise ValueError("inspect: to ablate, a language model's inputs need input_ids")
            return float(self._run(self._model, ids, watch, labels=labels).loss)
        states = self._run(self._model.base_model, ids, watch)[0]
        embedding: NDArray[Any] = states[0].float().mean(0).numpy()
        return embedding
