"""`regard.Model`. docs/models.md describes it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._cache import stored_type
from regard._kinds import DTYPE_NUMBERS, is_tensor
from regard._model.folder import Folder, find_folder, find_tokenizer
from regard._model.reply import Completion
from regard._model.settings import Settings, warn
from regard._scalars import flag, refuse_type
from regard._scalars import text as checked_text

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from regard._model.embedding import Embedder
    from regard._model.generation import Generation, Options, Prompt
    from regard._model.pairs import PairEncoder
    from regard._model.schema import Schema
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
    labels: tuple[str, ...] = ()
    """What a classifier's logits stand for."""
    has_encoder: bool = False
    """Whether an encoder reads a source for it, as in T5. The sizes are then the decoder's."""


def token_ids(function: str, ids: Any) -> NDArray[np.int64]:
    array = _arrays.adopt(function, "ids", ids)
    if array.dtype.kind not in "iu" and array.size > 0:
        raise TypeError(f"{function}: ids has type {array.dtype}, expected integers")
    return np.array(array, np.int64, order="C")


def _packed(encoded: list[list[int]], name: str, numbers: Sequence[int]) -> dict[str, NDArray[Any]]:
    """Messages call a text by `name` and its number."""
    if [] in encoded:
        raise ValueError(f"{name} {numbers[encoded.index([])]} has no tokens")
    return {
        "ids": np.fromiter(itertools.chain.from_iterable(encoded), np.int64),
        "offsets": np.array([0, *itertools.accumulate(map(len, encoded))], np.int64),
    }


def _in_parts(
    items: Sequence[Any], width: int, run: Callable[[Any, range], Any]
) -> NDArray[np.float32]:
    out = np.empty((len(items), width), np.float32)
    for first in range(0, len(items), TEXTS_AT_ONCE):
        part = slice(first, first + TEXTS_AT_ONCE)
        out[part] = run(items[part], range(first, part.stop))
    return out


def listed_texts(function: str, name: str, texts: Any) -> list[str]:
    if isinstance(texts, (str, Mapping)) or not isinstance(texts, Iterable):
        refuse_type(function, name, texts, "strings")
    return [checked_text(function, f"text {at}", each) for at, each in enumerate(texts)]


def listed_pairs(function: str, inputs: Any) -> list[tuple[str, ...]]:
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        refuse_type(function, "inputs", inputs, "texts or pairs of texts")
    listed = []
    for at, each in enumerate(inputs):
        is_pair = isinstance(each, (tuple, list, np.ndarray)) and len(each) == 2
        if not is_pair and not isinstance(each, str):
            refuse_type(function, f"input {at}", each, "a text or a pair of texts")
        own = each if is_pair else [each]
        listed.append(tuple(checked_text(function, f"input {at}", text) for text in own))
    return listed


_unpickled: weakref.WeakValueDictionary[str, Model] = weakref.WeakValueDictionary()


def _unpickle(version: int, name: str, options: dict[str, Any], identity: str) -> Model:
    """Pickles name this function, so it stays here."""
    if version != 1:
        raise ValueError(f"the pickled Model has version {version}: it needs a newer Regard")
    key = repr((name, options, identity))
    if (model := _unpickled.get(key)) is None:
        model = Model.load(name, **options)
        if model._identity != identity:
            raise ValueError(f"{name!r} is no longer the model that was pickled")
        _unpickled[key] = model
    return model


class Model:
    """A pretrained transformer that runs in C++. Make one with `Model.load`."""

    _folder: Folder
    _tokenizer: Path | None
    _name: str
    _options: dict[str, Any]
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
        return cls._load(name_or_folder, dtype, quantize, revision, tokenizer)

    @classmethod
    def _load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any,
        quantize: str | None,
        revision: str | None,
        tokenizer: str | os.PathLike[str] | None = None,
        **hub: Any,
    ) -> Self:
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
        self._folder = find_folder(name_or_folder, revision, **hub)
        self._name = os.fsdecode(name_or_folder)
        if tokenizer is not None and Path(tokenizer).expanduser().exists():
            tokenizer = str(self._tokenizer)
        commit = self._folder.commit
        self._options = {
            "dtype": name,
            "quantize": quantize,
            "revision": commit,
            "tokenizer": tokenizer,
        }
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
        own: dict[str, Any] = {"embedding_length": length, "labels": tuple(info.labels)}
        names = {each.name for each in dataclasses.fields(ModelInfo)} - set(own)
        return ModelInfo(**own, **{name: getattr(info, name) for name in names})

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<Model {info.family} of {info.layers} layers × {info.heads} heads, "
            f"{info.weight_bytes / 1e6:,.0f} MB{info.quantization and ' in '}{info.quantization}>"
        )

    @property
    def _identity(self) -> str:
        return self._model.cache_metadata()["regard.model"]

    def __reduce__(self) -> Any:
        name = self._name if self._folder.commit else str(self._folder.path)
        return _unpickle, (1, name, self._options, self._identity)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def _load_tokens(self, changes: Settings | None) -> Tokens:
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
        return self._load_tokens(None)

    @functools.cached_property
    def _embedder(self) -> Embedder:
        from regard._model.embedding import Embedder, EmbeddingSettings

        return Embedder(
            EmbeddingSettings(self._folder, self.info.max_length),
            self._tokens_with,
        )

    @functools.cached_property
    def _pairs(self) -> PairEncoder:
        from regard._model.embedding import EmbeddingSettings
        from regard._model.pairs import PairEncoder

        return PairEncoder(EmbeddingSettings(self._folder, self.info.max_length), self._tokens_with)

    def _tokens_with(self, changes: Settings | None) -> Tokens:
        return self._load_tokens(changes) if changes else self._tokens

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

    def logits(self, ids: Any, *, source: Any = None) -> Any:
        """Token ids (..., L) -> float32 (..., L, vocabulary). A torch tensor gives a tensor.

        For a model with an encoder, `source` (..., S) is what that reads.
        """
        array = token_ids("Model.logits", ids)
        if array.ndim == 0:
            raise ValueError("Model.logits: ids has shape (), expected (..., L)")
        if array.shape[-1] > self.info.max_length:  # Refused before the result is allocated.
            raise ValueError(
                f"Model.logits: the input has {array.shape[-1]} tokens, expected at most the "
                f"model's window of {self.info.max_length}"
            )
        sources = None if source is None else token_ids("Model.logits", source)
        if sources is not None and (sources.ndim == 0 or sources.shape[:-1] != array.shape[:-1]):
            raise ValueError(
                f"Model.logits: source has shape {sources.shape}, expected one like ids' "
                f"{array.shape} but for its last axis"
            )
        out = np.empty((*array.shape, self.info.vocabulary), np.float32)
        for index in np.ndindex(array.shape[:-1]):
            own = None if sources is None else sources[index]
            self._model.logits(_arrays.views(ids=array[index], source=own, out=out[index]))
        return sys.modules["torch"].from_numpy(out) if is_tensor(ids) else out

    def _embed(
        self,
        texts: Sequence[str],
        prefix: str | None,
        name: str,
        numbers: Sequence[int],
        length: int | None = None,
    ) -> tuple[NDArray[Any], list[int]]:
        """The whole embeddings, and the numbers of the texts that were cut."""
        encoded, cut = self._embedder.encode(texts, prefix, length)
        return self._embed_ids(encoded, prefix, name, numbers), [numbers[at] for at in cut]

    def _embed_ids(
        self, encoded: list[list[int]], prefix: str | None, name: str, numbers: Sequence[int]
    ) -> NDArray[np.float32]:
        out = np.empty((len(encoded), self._model.info().whole_embedding_width), np.float32)
        arrays = _arrays.views(**_packed(encoded, name, numbers), out=out)
        self._model.embed(arrays, self._embedder.prompt_tokens(prefix))
        return out

    def _embed_all(
        self, texts: list[str], prefix: str | None, width: int, length: int | None = None
    ) -> NDArray[np.float32]:
        def run(part: list[str], numbers: range) -> Any:
            return self._embed(part, prefix, "Model.embed: text", numbers, length)[0][:, :width]

        return _in_parts(texts, width, run)

    def embed(self, texts: str | Iterable[str], prefix: str | None = None) -> NDArray[np.float32]:
        """One row for each text, pooled and normalised as the model's files say.

        A single string gives a single vector. `prefix` goes before each text, in place of the
        model's default prompt: "" asks for none. Texts are cut to `info.embedding_length` tokens.
        """
        if isinstance(texts, str):
            return self.embed([texts], prefix)[0]  # type: ignore[no-any-return]
        if prefix is not None:
            checked_text("Model.embed", "prefix", prefix)
        checked = listed_texts("Model.embed", "texts", texts)
        return self._embed_all(checked, prefix, self.info.embedding_width)

    def _count_labels(self, function: str, only_one: bool = False) -> int:
        count = len(self.info.labels)
        if count == 0:
            raise ValueError(
                f"{function}: {self._name!r} has no classifier's head, expected a model whose "
                "class ends in ForSequenceClassification, such as a cross-encoder"
            )
        if only_one and count > 1:
            raise ValueError(
                f"{function}: the model has {count} labels, expected one: use classify"
            )
        return count

    def _classify(
        self,
        inputs: Sequence[tuple[str, ...]],
        name: str,
        numbers: Sequence[int],
        length: int | None = None,
    ) -> tuple[NDArray[Any], list[int]]:
        """Also gives the numbers of the inputs that were cut."""
        encoded, types, cut = self._pairs.encode(inputs, length)
        return self._classify_ids(encoded, types, name, numbers), [numbers[at] for at in cut]

    def _classify_ids(
        self, encoded: list[list[int]], types: list[int], name: str, numbers: Sequence[int]
    ) -> NDArray[np.float32]:
        out = np.empty((len(encoded), len(self.info.labels)), np.float32)
        arrays = _packed(encoded, name, numbers)
        self._model.classify(_arrays.views(**arrays, types=np.array(types, np.int64), out=out))
        return out

    def _classify_all(
        self, function: str, inputs: Any, length: int | None = None
    ) -> NDArray[np.float32]:
        def run(part: list[tuple[str, ...]], numbers: range) -> Any:
            return self._classify(part, f"{function}: input", numbers, length)[0]

        return _in_parts(listed_pairs(function, inputs), self._count_labels(function), run)

    def classify(self, inputs: str | Iterable[str | Sequence[str]]) -> NDArray[np.float32]:
        """A classifier's logits: a row for each text or pair, and a column for each label.

        A single string gives a single row. In a pair that is too long, the longer text is cut.
        """
        if isinstance(inputs, str):
            return self.classify([inputs])[0]  # type: ignore[no-any-return]
        return self._classify_all("Model.classify", inputs)

    def rerank(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        """A reranker's logit for each document, in their order. The higher, the more relevant."""
        function = "Model.rerank"
        self._count_labels(function, only_one=True)
        checked_text(function, "query", query)
        pairs = [(query, each) for each in listed_texts(function, "documents", documents)]
        return self._classify_all(function, pairs)[:, 0]

    @functools.cached_property
    def _byte_tokenizer(self) -> LLTokenizer:
        from regard._model.schema import byte_tokenizer

        return byte_tokenizer(self._tokens, self._model.info())

    def _schema(self, json_schema: Any) -> Schema | None:
        if json_schema is None:
            return None
        from regard._model.schema import Schema

        return Schema(self._byte_tokenizer, json_schema)

    def _generation_options(self, **options: Any) -> Options:
        from regard._model.generation import Options

        self._warn_if_unknown("generation_config.json")
        if self._tokens.chat_template is None:
            self._warn_if_unknown("chat_template.jinja")
        return Options(**options)

    def _generation(self, prompt: Prompt, json_schema: Any = None, **given: Any) -> Generation:
        from regard._model.generation import Generation

        options = self._generation_options(**given)
        return Generation(self._model, self._tokens, prompt, options, self._schema(json_schema))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        chat: bool | None = None,
        system: str | None = None,
        cache_dtype: Any = None,
        invariant: bool = True,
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
            min_p: Leaves out the tokens that are less than this share as likely as the likeliest.
            seed: Makes sampling repeatable.
            repetition_penalty: Above 1, it makes the tokens that have occurred less likely, those
                of the prompt too. The default is the model's.
            presence_penalty: Subtracted from the logit of each token that has been made,
            frequency_penalty: and this for each time.
            logit_bias: Added to the logits of these token ids.
            stop: The text ends before the first of these strings.
            json_schema: The text is JSON that fits it, unless `max_tokens` cuts it short.
            chat: Whether to use the model's chat template. By default it is used if there is one.
            system: A system message for that template.
            invariant: With False, long contexts decode faster, but the tokens may then depend on
                which were read together.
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
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            stop=stop,
            json_schema=json_schema,
            chat=chat,
            system=system,
            cache_dtype=cache_dtype,
            invariant=invariant,
            window=window,
            tolerance=tolerance,
            save_context=save_context,
            context=context,
        ).pieces()

    @overload
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = ...,
        temperature: float = ...,
        *,
        details: Literal[False] = ...,
        **options: Any,
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = ...,
        temperature: float = ...,
        *,
        details: Literal[True],
        **options: Any,
    ) -> Completion: ...
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        *,
        details: bool = False,
        **options: Any,
    ) -> str | Completion:
        """The text that follows `prompt`. It takes the options of `stream`.

        With `details` it gives a `Completion`. `logprobs=n` then asks for the log-probabilities of
        each token and of the n likeliest in its place.
        """
        _check_names("Model.generate", options, details, _STREAM_OPTIONS)
        generation = self._generation(
            prompt, max_tokens=max_tokens, temperature=temperature, **options
        )
        return generation.complete() if details else generation.complete().text

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = ...,
        temperature: float = ...,
        *,
        details: Literal[False] = ...,
        **options: Any,
    ) -> list[str]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = ...,
        temperature: float = ...,
        *,
        details: Literal[True],
        **options: Any,
    ) -> list[Completion]: ...
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        *,
        details: bool = False,
        **options: Any,
    ) -> list[str] | list[Completion]:
        """What `generate` gives for each prompt, from running them together.

        It takes no context, `window` or `tolerance`. `cache_bytes` is the budget for all their keys
        and values: 1 GiB by default, or the size of the weights if that is more.
        """
        from regard._model.generation import complete_many

        _check_names("Model.generate_many", options, details, _MANY_OPTIONS)
        if isinstance(prompts, (str, Mapping)) or not isinstance(prompts, Iterable):
            refuse_type("Model.generate_many", "prompts", prompts, "a list of prompts")
        schema, budget = options.pop("json_schema", None), options.pop("cache_bytes", None)
        own = self._generation_options(max_tokens=max_tokens, temperature=temperature, **options)
        completions = complete_many(
            self._model, self._tokens, list(prompts), own, self._schema(schema), budget
        )
        return completions if details else [each.text for each in completions]


_STREAM_OPTIONS = {*(Model.stream.__kwdefaults__ or ()), "logprobs"}
_MANY_OPTIONS = _STREAM_OPTIONS - {"window", "tolerance", "context", "save_context"} | {
    "cache_bytes"
}


def _check_names(function: str, options: dict[str, Any], details: bool, known: set[str]) -> None:
    if unknown := set(options) - known:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    if not flag(function, "details", details) and options.get("logprobs") is not None:
        raise ValueError(f"{function}: logprobs is given, expected details=True with it")
