"""A saved context: a KV cache file whose metadata has the text that it holds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from regard._cache import KVCache

_VERSION = "1"


@dataclass(frozen=True)
class Context:
    text: str
    ids: Sequence[int]
    time: datetime
    """What the chat template took for now. With another date the ids would not match."""
    chat: bool
    system: str | None

    def metadata(self) -> dict[str, str]:
        return {
            "context.version": _VERSION,
            "context.text": self.text,
            "context.ids": " ".join(map(str, self.ids)),
            "context.time": self.time.isoformat(),
            "context.chat": str(int(self.chat)),
            **({} if self.system is None else {"context.system": self.system}),
        }


def shared_tokens(cache: KVCache, held: Sequence[int], ids: Sequence[int]) -> int:
    """How many of `ids` can be skipped, where sequence 0 has read `held`. The last is always read,
    for its logits."""
    most = max(min(len(held), cache.length(0), len(ids) - 1), 0)
    count = next((at for at in range(most) if held[at] != ids[at]), most)
    # Before that, window layers no longer have their keys.
    return count if count >= cache._cache.least_length(0) else 0


def is_context(start: bytes, kind: bytes = b"context") -> bool:
    """Whether a file that starts so is a saved cache with that kind's metadata."""
    return start[8:].startswith(b'{"__metadata__"') and b'"user.%s.' % kind in start


def load_context(path: str | os.PathLike[str], maker: dict[str, str]) -> tuple[Context, KVCache]:
    """`maker` is the metadata that names the model. The cache has the one sequence 0."""
    cache = KVCache.load(path)
    found = cache.metadata
    name = f"generate: the context {os.fspath(path)!r}"
    if "context.version" not in found:
        raise ValueError(f"{name} is a KV cache, but not a saved context")
    if found["context.version"] != _VERSION:
        raise ValueError(
            f"{name} has version {found['context.version']!r}: it needs a newer Regard"
        )
    for key, own in maker.items():
        if found.get(key) != own:
            raise ValueError(
                f"{name} was made by another model, {found.get(key)!r}, expected this one, {own!r}"
            )
    try:
        ids = [int(number) for number in found["context.ids"].split()]
        time, chat = datetime.fromisoformat(found["context.time"]), found["context.chat"] == "1"
        context = Context(found["context.text"], ids, time, chat, found.get("context.system"))
        if cache.length(0) != len(ids):
            raise ValueError("its tokens and its cache differ in length")
    except (KeyError, ValueError) as error:
        raise ValueError(f"{name} is damaged: {error}") from None
    return context, cache
