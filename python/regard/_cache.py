"""The paged cache of keys and values. docs/cache.md describes it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core, _request
from regard._kinds import DTYPE_NUMBERS, Array, ArrayLike
from regard._library import make_outputs
from regard._options import RaggedOptions, defaults_of, refuse_unknown, spelled_out
from regard._request import kind_of, make_request, results_asked_for
from regard._scalars import file_path, flag, integer, refuse_type, text
from regard._skipping import reporting

_OPTIONS = defaults_of(RaggedOptions)
_STORED_TYPES = ("float32", "bfloat16", "float16", "int8")


def stored_type(function: str, argument: str, dtype: Any, int8: bool = True) -> str:
    """From a name, or a NumPy or torch type."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    known = _STORED_TYPES if int8 else _STORED_TYPES[:-1]
    if name not in known:
        raise ValueError(f"{function}: {argument} is {dtype!r}, expected one of {', '.join(known)}")
    return name


def _texts(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        refuse_type("KVCache", "metadata", metadata, "a dictionary of strings")
    for key, value in metadata.items():
        text("KVCache", "a key of metadata", key)
        text("KVCache", f"metadata[{key!r}]", value)
    return dict(metadata)


class KVCache:
    """Keys and values of many sequences, in pages that forked sequences share.

    Any number of threads may use one cache, and a call that raises has changed nothing.

    Args:
        layers: The model's layers. A page holds its tokens for all of them.
        kv_heads: The KV heads of each layer.
        head_dim: The size of a key.
        value_dim: The size of a value. The default is `head_dim`.
        dtype: What is stored: "float32", "bfloat16", "float16" or "int8".
        page_size: The tokens in a page. Multiples of 16 are the fastest.
        max_bytes: An append that would take `bytes_used` past this raises `CacheFullError`.
        metadata: Strings of your own, saved with the cache.
        windows: For each layer, how many keys a query sees there, or 0 for all. Each append frees
            the pages that its tokens no longer see.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: Any = "float32",
        page_size: int = 64,
        max_bytes: int | None = None,
        metadata: Mapping[str, str] | None = None,
        windows: Iterable[int] = (),
    ) -> None:
        self._wrap(
            _core.KVCache(
                integer("KVCache", "layers", layers),
                integer("KVCache", "kv_heads", kv_heads),
                integer("KVCache", "head_dim", head_dim),
                None if value_dim is None else integer("KVCache", "value_dim", value_dim),
                DTYPE_NUMBERS[stored_type("KVCache", "dtype", dtype)],
                integer("KVCache", "page_size", page_size),
                None if max_bytes is None else integer("KVCache", "max_bytes", max_bytes),
                _texts(metadata),
                [integer("KVCache", "a window", window) for window in windows],
            )
        )

    def _wrap(self, cache: _core.KVCache) -> None:
        self._cache = cache
        self._options = cache.options()

    def __repr__(self) -> str:
        return (
            f"<KVCache of {self.layers} layers × {self.kv_heads} heads × {self.head_dim} in "
            f"{self.dtype}: {len(self.sequences)} sequences, {self.bytes_used:,} bytes>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache cannot be pickled or copied: use `save`, or `fork` a sequence")

    @property
    def layers(self) -> int:
        return self._options[0]

    @property
    def kv_heads(self) -> int:
        return self._options[1]

    @property
    def head_dim(self) -> int:
        return self._options[2]

    @property
    def value_dim(self) -> int:
        return self._options[3]

    @property
    def dtype(self) -> str:
        return _core.dtype_names[self._options[4]]

    @property
    def page_size(self) -> int:
        return self._options[5]

    @property
    def max_bytes(self) -> int | None:
        return self._options[6]

    @property
    def metadata(self) -> dict[str, str]:
        """A copy."""
        return dict(self._options[7])

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(self._options[8])

    @property
    def bytes_used(self) -> int:
        """The bytes in pages. A page that sequences share counts once."""
        return self._cache.bytes_used()

    @property
    def sequences(self) -> list[int]:
        """The ids in use, in rising order. No id is ever used twice."""
        return self._cache.sequences()

    def new_sequence(self) -> int:
        """Returns the id of an empty sequence."""
        return self._cache.new_sequence()

    def length(self, sequence: int, layer: int = 0) -> int:
        function = "KVCache.length"
        return self._cache.length(
            integer(function, "sequence", sequence), integer(function, "layer", layer)
        )

    def fork(self, sequence: int) -> int:
        """Returns the id of a copy, which shares its pages until either is appended to."""
        return self._cache.fork(integer("KVCache.fork", "sequence", sequence))

    def truncate(self, sequence: int, length: int) -> None:
        """Cuts every layer to `length`, which none may be short of."""
        function = "KVCache.truncate"
        self._cache.truncate(
            integer(function, "sequence", sequence), integer(function, "length", length)
        )

    def evict(
        self,
        sequence: int,
        *,
        recent: int,
        rotary: float | ArrayLike | None,
        first: int = 4,
        dims: int | None = None,
        interleaved: bool = False,
    ) -> int:
        """Keeps only the first and the recent tokens, and returns how many it dropped.

        The recent ones move up, so the next token's position is `length(sequence)`. `rotary` is the
        base that `rope` rotated the keys with, or each pair's frequency, or None if they have no
        rotary positions. `dims` and `interleaved` are as in `rope`.
        """
        function = "KVCache.evict"
        base, frequencies = None, []
        if rotary is not None:
            given = _arrays.adopt(function, "rotary", rotary)
            if given.dtype.kind not in "fiu" or given.ndim > 1 or given.size == 0:
                refuse_type(function, "rotary", rotary, "a base, a list of frequencies, or None")
            base, frequencies = (
                (1.0, given.astype(float).tolist()) if given.ndim else (float(given), [])
            )
        return self._cache.evict(
            integer(function, "sequence", sequence),
            integer(function, "first", first),
            integer(function, "recent", recent),
            base,
            frequencies,
            None if dims is None else integer(function, "dims", dims),
            flag(function, "interleaved", interleaved),
        )

    def release(self, sequence: int) -> None:
        """Ends a sequence, and frees the pages that no other one shares."""
        self._cache.release(integer("KVCache.release", "sequence", sequence))

    def append(self, sequence: int, k: Array, v: Array, layer: int = 0) -> None:
        """Adds k (Hkv, n, D) and v (Hkv, n, Dv), of any floating type, rounded to the cache's."""
        function = "KVCache.append"
        arrays: dict[str, Any] = {"k": k, "v": v}
        kind = kind_of(function, arrays)
        if kind is not _arrays:
            import regard._torch.calls

            regard._torch.calls.refuse_gradients(function, arrays)
        self._cache.append(
            integer(function, "sequence", sequence),
            integer(function, "layer", layer),
            _core.Views(kind.describe, function, arrays),
            kind.executor(),
        )

    def read(self, sequence: int, layer: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
        """Copies of k (Hkv, n, D) and v (Hkv, n, Dv) in the cache's type, or float32 for int8."""
        function = "KVCache.read"
        sequence = integer(function, "sequence", sequence)
        layer = integer(function, "layer", layer)
        dtype = DTYPE_NUMBERS["float32" if self.dtype == "int8" else self.dtype]
        while True:
            rows = self.kv_heads, self._cache.length(sequence, layer)
            k, v = (
                _arrays.empty((*rows, width), dtype) for width in (self.head_dim, self.value_dim)
            )
            if self._cache.read(sequence, layer, _arrays.views(k=k, v=v)):
                return k, v  # Otherwise another thread has just truncated the sequence.

    @spelled_out(RaggedOptions)
    def attend(
        self,
        sequences: Iterable[int],
        q: Array,
        layer: int = 0,
        q_offsets: ArrayLike | None = None,
        **options: Unpack[RaggedOptions],
    ) -> Array | Any:
        """Attention over what one layer holds of each sequence, with the options of `attention`.

        q is (B, H, Lq, D), with an entry for each of `sequences`. With `q_offsets` it is packed as
        in `attention_varlen`, so that sequences can have different numbers of queries. By default
        they stand at the sequence's end, so append their keys first.
        """
        if q_offsets is None and type(sequences) is list and _request.direct is not None:
            out = _request.direct.attend_cache(self._cache, sequences, q, layer, options, _OPTIONS)
            if out is not None:
                return out
        function = "KVCache.attend"
        refuse_unknown(function, options, _OPTIONS)
        if not isinstance(sequences, Iterable):
            refuse_type(function, "sequences", sequences, "a list of ids")
        ids = [integer(function, "an entry of sequences", sequence) for sequence in sequences]
        offsets = {} if q_offsets is None else {"q_offsets": q_offsets}
        request = make_request(function, {"q": q}, offsets, **options)
        kind = kind_of(function, {"q": q})
        if kind is not _arrays:
            import regard._torch.attention

            regard._torch.attention.prepare_constant_call(request)
        inputs = _core.Views(kind.describe, function, request.arrays)
        shape = (*q.shape[:-1], self.value_dim)
        outputs = make_outputs(kind, request, shape, inputs.dtype("q"))
        arguments = ids, integer(function, "layer", layer), inputs
        views = _core.Views(kind.describe, function, outputs)
        if request.report is None:
            self._cache.attend(*arguments, request.scalars, views, kind.executor())
        else:
            with reporting(request.scalars, request.report) as scalars:
                self._cache.attend(*arguments, scalars, views, kind.executor())
        return results_asked_for(request, outputs["out"], outputs["lse"], outputs["state"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, which replaces an earlier one only once it is whole."""
        self._cache.save(file_path("KVCache.save", path), self.metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError for a file that is cut, altered, foreign or too new."""
        cache = cls.__new__(cls)
        cache._wrap(_core.KVCache.load(file_path("KVCache.load", path)))
        return cache
