"""Keeping a special token's spelling inside a message from becoming that token.

A tokenizer looks for special tokens before it normalises. So a break goes into each spelling, and a
first step of normalising takes it out again.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

BREAK = "\ufdd0\ufdd1"  # Unicode keeps these for a program's own use.


class Spellings:
    def __init__(self, plain: Tokenizer) -> None:
        self._plain = plain
        special = [x.content for x in plain.get_added_tokens_decoder().values() if x.special]
        # A break that the text has already is broken too, and so stays.
        self._starts = re.compile(f"(?={'|'.join(map(re.escape, [BREAK, *special]))}).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """All the strings in it, at any depth."""
        if isinstance(value, str):
            return self._starts.sub(lambda start: start[0] + BREAK, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, (list, tuple)) else value

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        steps = json.loads(self._plain.to_str())
        for token in steps["added_tokens"]:
            token["normalized"] &= not token["special"]
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        normalizers = list(filter(None, [mend, steps["normalizer"]]))
        steps["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        tokenizer = Tokenizer.from_str(json.dumps(steps))
        tokenizer.encode_special_tokens = self._plain.encode_special_tokens
        return tokenizer
