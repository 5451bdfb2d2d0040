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

    def shared_with(self, ids: Sequence[int]) -> int:
        """How many tokens can be skipped. The last is always read, for its logits."""
        pairs = enumerate(zip(self.ids, ids[:-1], strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(self.ids), len(ids) - 1))


def is_context(start: bytes) -> bool:
    return start[8:].startswith(b'{"__metadata__"') and b'"user.context.' in start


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
