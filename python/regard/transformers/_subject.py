"""A Transformers model, as `regard.inspect` needs it."""

from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from regard._model.settings import warn
from regard._report.passage import pieces_of
from regard._report.subjects import Heads, Observer
from regard.transformers._layers import Layers
from regard.transformers._runs import TransformersRun, watching
from regard.transformers._shares import direct_shares


def _first_input(layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Any) -> Heads:
    if len(q) != 1:
        raise ValueError(f"inspect: attention has a batch of {len(q)}, expected one input")
    arrays = {name: options[name] for name in ("mask", "bias")}
    firsts = {name: x[0] for name, x in arrays.items() if x is not None and x.dim() == 4}
    return Heads(layer, q[0], k[0], v[0], out[0].transpose(0, 1), options | firsts)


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
        self._whole, self._given_tokenizer = model, tokenizer
        patch = getattr(self._model.config, "patch_size", None)
        self.patch_size = patch if isinstance(patch, int) else None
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

        with watching(model, layers, watch_layers), torch.no_grad():
            return model(**inputs, **options)

    def observe(self, ids: Any, observer: Observer) -> None:
        seen: set[int] = set()

        def watch(layer: int, *call: Any) -> None:
            if layer not in seen:  # A layer may apply its weights to several values.
                seen.add(layer)
                observer(_first_input(layer, *call))

        self._run(self._model.base_model, ids, watch)

    def observe_target(self, ids: Any, target: str, observer: Observer) -> list[str]:
        model, tokenizer = self._whole, self._given_tokenizer
        if not self._is_part or tokenizer is None:
            raise ValueError(
                "inspect: target is given, expected none without an encoder-decoder and tokenizer"
            )
        start = model.config.decoder_start_token_id
        tokens = tokenizer(text_target=target)["input_ids"]
        tokens = tokens[1:] if tokens[:1] == [start] else tokens
        given = ids if isinstance(ids, Mapping) else {"input_ids": torch.tensor([ids])}
        inputs = {
            name: x for name, x in given.items() if not name.startswith(("labels", "decoder_"))
        }
        decoder = model.get_decoder()
        layers, within = Layers(decoder), set(decoder.modules())

        def watch(module: Module, *call: Any) -> None:
            if module in within and layers.is_cross_attention(module):
                observer(_first_input(layers.number(module), *call))

        with watching(model, layers, watch), torch.no_grad():
            model.base_model(
                **inputs, decoder_input_ids=torch.tensor([[start, *tokens[:-1]]]), use_cache=False
            )
        return pieces_of(tokenizer.backend_tokenizer, tokens)

    def run(self, texts: list[list[int]]) -> TransformersRun:
        return TransformersRun(self._model, texts)

    def shares(self, ids: list[int], factors: dict[int, float]) -> tuple[NDArray[Any], float]:
        return direct_shares(self._model, ids, factors)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        def watch(
            layer: int, _q: Tensor, _k: Tensor, _v: Tensor, out: Tensor, _options: Any
        ) -> None:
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
