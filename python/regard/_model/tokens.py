"""Between text and token ids, as a model's files say."""

from __future__ import annotations

import functools
import re
from array import array
from collections.abc import Sequence
from pathlib import Path

from tokenizers import models

from regard._model.gguf_tokenizer import GgufTokenizer
from regard._model.long_text import enough_of, frame, in_pieces
from regard._model.settings import Settings
from regard._model.spellings import Spellings
from regard._model.tokenizer import has_token_types, load_tokenizer

_LOOSE_ENDINGS = re.compile(r" ([.?!,]|n't|'m|'s|'ve|'re)| (') ")
BROKEN = "\ufffd"  # What a decoder gives for a part of a character.


class TooManyTokensError(ValueError):
    pass


def _template_in(folder: Path, settings: Settings) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return path.read_text("utf-8-sig")
        except UnicodeError:
            raise ValueError(f"{str(path)!r} is not UTF-8 text") from None
    template = settings.get("chat_template", str, list, dict)
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        template = {str(each.get("name")): each.get("template") for each in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        settings.refuse("chat_template", "text, or a list of named templates")
    return template


class Tokens:
    def __init__(
        self, model: Path, given: Path | None = None, changes: Settings | None = None
    ) -> None:
        """`model` is a folder or a GGUF file, and `given` a folder or a tokenizer.json to use in
        its place. `changes` go before the settings in tokenizer_config.json."""
        self._model = model
        self._folder = folder = given if given and given.is_dir() else model
        self.settings = Settings.read(folder / "tokenizer_config.json")
        for settings in filter(None, (self.settings, changes)):
            settings.review("tokenizer_config.json")
            self.settings.values |= settings.values
        self._gguf = GgufTokenizer(model) if model.is_file() else None
        if self._gguf and not given:
            self.plain = self._gguf.build()
            self.special: dict[str, str] = {}
        else:
            file = given if given and given.is_file() else folder / "tokenizer.json"
            self.plain, self.special = load_tokenizer(file, folder, self.settings)
        if self._gguf:
            self.special = self._gguf.special_tokens(self.plain) | self.special
        side = (self.plain.truncation or {}).get("direction")
        self.cuts_start = self.settings.get("truncation_side", str, default=side) == "left"
        self.plain.no_padding()
        self.plain.no_truncation()
        tidies = self.settings.get("clean_up_tokenization_spaces", bool)
        self._tidies = tidies and not isinstance(self.plain.model, models.BPE)

    def encode(
        self, text: str, special: bool = True, most: int | None = None, escaped: bool = False
    ) -> array[int]:
        """Raises TooManyTokensError for a text that goes on far past `most` tokens.
        `escaped` is for one with parts that have been through `spellings.escape`."""
        before, after = frame(self.plain) if special else ([], [])
        ids = array("q", before)
        tokenizer = self.spellings.tokenizer if escaped else self.plain
        if most is not None and len(enough_of(tokenizer, text, most + 1)) < len(text):
            raise TooManyTokensError(
                f"generate: the prompt has more tokens than the model's window of {most}"
            )
        for piece in in_pieces(tokenizer, text):
            ids.extend(piece)
        ids.extend(after)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.plain.decode(list(ids))
        return _LOOSE_ENDINGS.sub(r"\1\2", text) if self._tidies else text

    def text_after(self, known: list[int], ids: list[int]) -> str:
        start, whole = self.decode(known), self.decode(known + ids)
        # One stray byte token spoils the whole run of them that it joins.
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids)

    @functools.cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.plain)

    @property
    def has_token_types(self) -> bool:
        return has_token_types(self._folder, self.settings)

    @functools.cached_property
    def chat_template(self) -> str | None:
        template = _template_in(self._folder, self.settings)
        if not template and self._gguf:
            return self._gguf.chat_template
        if not template and self._folder != self._model:
            return _template_in(self._model, Settings.read(self._model / "tokenizer_config.json"))
        return template


class Detokenizer:
    """The text of tokens as they come. A token may hold part of a character, and its spaces may
    depend on the token before it."""

    def __init__(self, tokens: Tokens, before: Sequence[int]) -> None:
        self._tokens = tokens
        for count in range(1, 64):
            self._known = list(before[-count:])
            if (text := tokens.decode(self._known)) and BROKEN not in text:
                break
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        piece = self.rest()
        if piece.endswith(BROKEN):
            return ""
        if piece:
            self._known = self._waiting
        self._waiting = []
        return piece

    def rest(self) -> str:
        return self._tokens.text_after(self._known, self._waiting) if self._waiting else ""
