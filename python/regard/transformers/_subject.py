"""A Transformers model, as `regard.inspect` needs it."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard._report.subjects import Observer
from regard.transformers._attention import watcher


class TransformersSubject:
    """Of an encoder-decoder, the encoder."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.name = model.name_or_path or type(model).__name__
        self.generates = self._model is model and model.can_generate()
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
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()

    def _run(self, model: Any, ids: Any, watch: Callable[..., None], **options: Any) -> Any:
        inputs = ids if isinstance(ids, Mapping) else {"input_ids": torch.tensor([ids])}
        modes = [(module, module.training) for module in model.modules()]
        token = watcher.set(watch)
        try:
            with torch.no_grad():
                return model.eval()(**inputs, **options)
        finally:
            watcher.reset(token)
            for module, training in modes:
                module.training = training

    def observe(self, ids: Any, observer: Observer) -> None:
        def watch(q: Tensor, k: Tensor, options: dict[str, Any], _out: Tensor) -> None:
            if len(q) != 1:
                raise ValueError(f"inspect: attention has a batch of {len(q)}, expected one input")
            if q.shape[2] == k.shape[2]:  # Others attend to something else than the input.
                arrays = {name: options[name] for name in ("mask", "bias")}
                firsts = {
                    name: x[0] for name, x in arrays.items() if x is not None and x.dim() == 4
                }
                observer(q[0], k[0], options | firsts)

        self._run(self._model.base_model, ids, watch)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        layers = itertools.count()

        def watch(q: Tensor, k: Tensor, _options: dict[str, Any], out: Tensor) -> None:
            if q.shape[2] == k.shape[2] and next(layers) == silenced[0]:
                out[:, :, silenced[1]] = 0

        if self.generates:
            labels = ids["input_ids"] if isinstance(ids, Mapping) else torch.tensor([ids])
            return float(self._run(self._model, ids, watch, labels=labels).loss)
        states = self._run(self._model.base_model, ids, watch)[0]
        embedding: NDArray[Any] = states[0].float().mean(0).numpy()
        return embedding
