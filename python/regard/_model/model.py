"""`regard.Model`. docs/models.md describes it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._cache import stored_type
from regard._kinds import DTYPE_NUMBERS, is_tensor
from regard._model.folder import Folder, find_folder, find_tokenizer
from regard._model.settings import Settings, warn
from regard._scalars import refuse_type
from regard._scalars import text as checked_text

if TYPE_CHECKING:
    from regard._model.embedding import Embedder
    from regard._model.generation import Generation, Prompt
    from regard._model.tokens import Tokens

DEFAULT_MAX_TOKENS = 256
TEXTS_AT_ONCE = 256
QUANTIZE = (None, "int8", "int4")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInfo:
    family: str
    """The configuration's `model_type`."""
    generates: bool
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int
    """The most tokens in a sequence."""
    weight_bytes: int
    embedding_width: int = 0
    """The columns that `embed` gives."""
    embedding_length: int = 0
    """The tokens that `embed` cuts a text to."""
    quantization: str = ""
    """The formats of its quantised matrices, such as "int8" or "Q4_K, Q6_K"."""


def token_ids(function: str, ids: Any) -> NDArray[np.int64]:
    array = _arrays.adopt(function, "ids", ids)
    if array.dtype.kind not in "iu" and array.size > 0:
        raise TypeError(f"{function}: ids has type {array.dtype}, expected integers")
    return np.array(array, np.int64, order="C")


class Model:
    """A pretrained transformer that runs in C++. Make one with `Model.load`."""

    _folder: Folder
    _tokenizer: Path | None
    _name: str
    _model: _core.Model

    def __init__(self) -> None:
        raise TypeError("make a Model with Model.load(name_or_folder)")

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: Any = None,
        quantize: str | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Reads a folder or a GGUF file, or else fetches the model from the Hugging Face Hub.

        Args:
            name_or_folder: A GGUF file on the Hub is "owner/repository/file.gguf".
            dtype: The type to keep the matrices in: "float32", "bfloat16" or "float16". By default
                each keeps the type that its file has. The arithmetic stays float32.
            quantize: "int8" or "int4" quantises the matrices as they load, and multiplies in
                integers. It is several times as fast, and not exact.
            revision: A branch, a tag or a commit on the Hub.
            tokenizer: A folder, a tokenizer.json or a name on the Hub, in place of the model's own.
        """
        if isinstance(dtype, str) and dtype in QUANTIZE:
            raise ValueError(
                f"Model.load: dtype is {dtype!r}, expected a floating type, or quantize={dtype!r}"
            )
        name = None if dtype is None else stored_type("Model.load", "dtype", dtype, int8=False)
        if quantize is not None and not isinstance(quantize, str):
            refuse_type("Model.load", "quantize", quantize, '"int8", "int4" or None')
        if quantize not in QUANTIZE:
            raise ValueError(f"Model.load: quantize is {quantize!r}, expected int8 or int4")
        if name and quantize:  # Before anything is fetched.
            raise ValueError("Model.load: dtype and quantize are both given, expected at most one")
        self = cls.__new__(cls)
        self._tokenizer = None if tokenizer is None else find_tokenizer(tokenizer)
        self._folder = find_folder(name_or_folder, revision)
        self._name = os.fsdecode(name_or_folder)
        self._model = _core.Model.load(
            os.fsencode(self._folder.path),
            DTYPE_NUMBERS[name] if name else None,
            QUANTIZE.index(quantize),
        )
        warn(self._model.info().warnings)
        return self

    @functools.cached_property
    def info(self) -> ModelInfo:
        from regard._model.embedding import EmbeddingSettings

        info = self._model.info()
        length = info.max_length
        with contextlib.suppress(ValueError):  # That is for `embed` to report.
            length = EmbeddingSettings(self._folder, length).length
        names = {each.name for each in dataclasses.fields(ModelInfo)} - {"embedding_length"}
        return ModelInfo(embedding_length=length, **{name: getattr(info, name) for name in names})

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<Model {info.family} of {info.layers} layers × {info.heads} heads, "
            f"{info.weight_bytes / 1e6:,.0f} MB{info.quantization and ' in '}{info.quantization}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Model cannot be pickled or copied: load it again")

    def _tokens_with(self, changes: Settings | None) -> Tokens:
        from regard._model.tokens import Tokens

        tokens = Tokens(self._folder.path, self._tokenizer, changes)
        if self._tokenizer is None:
            return tokens
        count, rows = tokens.plain.get_vocab_size(), self.info.vocabulary
        if count > rows:
            warn([f"the tokenizer has {count} tokens and the model {rows}: it may be another's"])
        return tokens

    @functools.cached_property
    def _tokens(self) -> Tokens:
        self._warn_if_unknown("tokenizer_config.json")
        return self._tokens_with(None)

    @functools.cached_property
    def _embedder(self) -> Embedder:
        from regard._model.embedding import Embedder, EmbeddingSettings

        return Embedder(
            EmbeddingSettings(self._folder, self.info.max_length),
            lambda changes: self._tokens_with(changes) if changes else self._tokens,
        )

    def _warn_if_unknown(self, file: str) -> None:
        if file in self._folder.unknown:
            warn(
                [
                    f"the cache has no {file} for {self._name!r}, and the Hugging Face Hub cannot "
                    "be asked for it: if the model has one, its settings are not applied"
                ]
            )

    def encode(self, text: str, /) -> list[int]:
        """The token ids of a text, with the special tokens that the tokenizer adds."""
        if not isinstance(text, str):
            refuse_type("Model.encode", "text", text, "a string. For vectors, use Model.embed")
        return self._tokens.encode(checked_text("Model.encode", "text", text)).tolist()

    def decode(self, ids: Any, /) -> str:
        """The text of token ids, without special tokens."""
        array = token_ids("Model.decode", ids)
        if array.ndim != 1 or ((array < 0) | (array >= self.info.vocabulary)).any():
            raise ValueError(f"Model.decode: expected a list of ids below {self.info.vocabulary}")
        return self._tokens.decode(array.tolist())

    def logits(self, ids: Any) -> Any:
        """Token ids (..., L) -> float32 (..., L, vocabulary). A torch tensor gives a tensor."""
        array = token_ids("Model.logits", ids)
        if array.ndim == 0:
            raise ValueError("Model.logits: ids has shape (), expected (..., L)")
        if array.shape[-1] > self.info.max_length:  # Refused before the result is allocated.
            raise ValueError(
                f"Model.logits: the input has {array.shape[-1]} tokens, expected at most the "
                f"model's window of {self.info.max_length}"
            )
        out = np.empty((*array.shape, self.info.vocabulary), np.float32)
        for index in np.ndindex(array.shape[:-1]):
            self._model.logits(_arrays.views(ids=array[index], out=out[index]))
        return sys.modules["torch"].from_numpy(out) if is_tensor(ids) else out

    def _embed(
        self, texts: Sequence[str], prefix: str | None, name: str, numbers: Sequence[int]
    ) -> tuple[NDArray[Any], list[int]]:
        """Also gives the numbers of the texts that were cut. Messages call one by `name` too."""
        encoded, cut = self._embedder.encode(texts, prefix)
        if [] in encoded:
            raise ValueError(f"{name} {numbers[encoded.index([])]} has no tokens")
        offsets = np.array([0, *itertools.accumulate(map(len, encoded))], np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int64)
        out = np.empty((len(texts), self.info.embedding_width), np.float32)
        self._model.embed(_arrays.views(ids=ids, offsets=offsets, out=out))
        return out, [numbers[at] for at in cut]

    def embed(self, texts: str | Iterable[str], prefix: str | None = None) -> NDArray[np.float32]:
        """One row for each text, pooled and normalised as the model's files say.

        A single string gives a single vector. `prefix` goes before each text, in place of the
        model's default prompt: "" asks for none. Texts are cut to `info.embedding_length` tokens.
        """
        if isinstance(texts, str):
            return self.embed([texts], prefix)[0]  # type: ignore[no-any-return]
        if not isinstance(texts, Iterable) or isinstance(texts, Mapping):
            refuse_type("Model.embed", "texts", texts, "strings")
        if prefix is not None:
            checked_text("Model.embed", "prefix", prefix)
        checked = [checked_text("Model.embed", f"text {at}", each) for at, each in enumerate(texts)]
        out = np.empty((len(checked), self.info.embedding_width), np.float32)
        for first in range(0, len(checked), TEXTS_AT_ONCE):
            part = slice(first, first + TEXTS_AT_ONCE)
            numbers = range(first, part.stop)
            out[part] = self._embed(checked[part], prefix, "Model.embed: text", numbers)[0]
        return out

    def _generation(self, prompt: Prompt, **options: Any) -> Generation:
        from regard._model.generation import Generation, Options

        self._warn_if_unknown("generation_config.json")
        if self._tokens.chat_template is None:
            self._warn_if_unknown("chat_template.jinja")
        return Generation(self._model, self._tokens, prompt, Options(**options))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool | None = None,
        system: str | None = None,
        cache_dtype: Any = None,
        window: int | None = None,
        tolerance: float = 0.0,
        save_context: str | os.PathLike[str] | None = None,
        context: str | os.PathLike[str] | None = None,
    ) -> Iterator[str]:
        """Gives the text that follows `prompt`, piece by piece as it is made.

        Args:
            prompt: Text, or for a chat model a list of {"role": ..., "content": ...}.
            max_tokens: It also ends at a stop token, and where the model's window is full.
            temperature: 0 takes the likeliest token each time.
            top_k: Samples from this many of the likeliest tokens,
            top_p: and then from the fewest of those whose share is at least this.
            seed: Makes sampling repeatable.
            chat: Whether to use the model's chat template. By default it is used if there is one.
            system: A system message for that template.
            cache_dtype: "float32", "bfloat16", "float16" or "int8". The default is float32, or
                float16 for a quantised model.
            window: The most tokens that the cache holds, for a model with rotary positions. It
                keeps the first four and the recent ones, so any length fits in constant memory.
            tolerance: As in `attention`.
            save_context: A file to save the prompt's cache in. It replaces only another context.
            context: Such a file. `prompt` then continues its text, which is not read again.
        """
        return self._generation(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            chat=chat,
            system=system,
            cache_dtype=cache_dtype,
            window=window,
            tolerance=tolerance,
            save_context=save_context,
            context=context,
        ).pieces()

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        **options: Any,
    ) -> str:
        """The text that follows `prompt`. It takes the options of `stream`."""
        return "".join(self.stream(prompt, max_tokens, temperature, **options))
