"""The inspected text, as tokens and as words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from regard._model.long_text import enough_of


class Passage:
    def __init__(self, tokenizer: Any, text: str, max_tokens: int | None, window: int) -> None:
        """Without `max_tokens` it is whole, or else at least longer than the `window`."""
        needed = enough_of(tokenizer, text, min(max_tokens or window, window))
        self.is_whole = len(needed) == len(text)
        encoding = tokenizer.encode(needed, add_special_tokens=False)
        if max_tokens is not None:
            encoding.truncate(max(max_tokens - tokenizer.num_special_tokens_to_add(False), 0))
        encoding = tokenizer.post_process(encoding)
        self._text = text
        self.ids: list[int] = encoding.ids
        self._spans = np.array(encoding.offsets, int).reshape(-1, 2)
        special = {
            at for at, token in tokenizer.get_added_tokens_decoder().items() if token.special
        }
        added, names = encoding.special_tokens_mask, encoding.tokens
        self.separators = [
            at
            for at, token in enumerate(self.ids)
            if added[at] or (token in special and "unk" not in names[at].lower())
        ]
        self.pieces: list[str] = []
        """Joined, they give the text back, with the names of the tokens that were added."""
        done = 0
        for at, (_, end) in enumerate(encoding.offsets):
            self.pieces.append(names[at] if added[at] else text[done:end])
            done = max(done, end)

    def _occurrences(self, given: str) -> list[tuple[int, int]]:
        """Their spans in the text. WORD#N chooses one."""
        word, number = given, None
        if match := re.fullmatch(r"(.+)#([1-9]\d*)", given, re.DOTALL):
            word, number = match[1], int(match[2])
        # The second pattern is for scripts that leave no space between words.
        edge = "[0-9A-Za-z\u00c0-\u024f]"
        bounded = [rf"(?<!\w){re.escape(word)}(?!\w)", f"(?<!{edge}){re.escape(word)}(?!{edge})"]
        matches = (list(re.finditer(pattern, self._text, re.IGNORECASE)) for pattern in bounded)
        found: list[re.Match[str]] = next(filter(None, matches), [])
        cut = " within max_tokens" if word and len(found) >= (number or 1) else ""
        found = [each for each in found if word and self._tokens(each.span())]
        if len(found) < (number or 1):
            raise ValueError(
                f"inspect: the text has {word!r} {len(found)} times{cut}, expected {number or 1}"
            )
        return [each.span() for each in (found[number - 1 : number] if number else found)]

    def _tokens(self, span: tuple[int, int]) -> list[int]:
        return np.flatnonzero(
            (self._spans[:, 0] < span[1]) & (self._spans[:, 1] > span[0])
        ).tolist()

    def pair(self, words: tuple[str, str], causal: bool) -> tuple[list[int], list[int]]:
        """The tokens of the first source that can see a target, and of the nearest such."""
        source, target = words
        targets = self._occurrences(target)
        for span in self._occurrences(source):
            seen = [each for each in targets if each != span and (each < span or not causal)]
            if seen:
                nearest = min(seen, key=lambda each: abs(each[0] - span[0]))
                return self._tokens(span), self._tokens(nearest)
        where = "before it, where this model can look: give the reader first"
        raise ValueError(
            f"inspect: {source!r} has no {target!r} {where if causal else 'besides itself'}"
        )


def pieces_of(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text, where there is no text to cut them from."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token) or "" for token in ids]
