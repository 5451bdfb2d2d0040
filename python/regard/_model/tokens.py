"""Between text and token ids, as a model's folder says."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from regard._model.folder import read_settings


def _refuse_in_template(message: str) -> NoReturn:
    raise ValueError(message)


class Tokens:
    def __init__(self, folder: Path, window: int) -> None:
        self._folder = folder
        self._window = window
        self._settings = read_settings(folder / "special_tokens_map.json") | read_settings(
            folder / "tokenizer_config.json"
        )
        self.plain = self._load()

    def _load(self) -> tokenizers.Tokenizer:
        path = self._folder / "tokenizer.json"
        if not path.exists():
            raise ValueError(f"{str(self._folder)!r} has no tokenizer.json, which text needs")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{str(path)!r} is not a tokenizer: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        lowercase = self._settings.get("do_lower_case")
        if isinstance(lowercase, bool) and hasattr(tokenizer.normalizer, "lowercase"):
            tokenizer.normalizer.lowercase = lowercase  # Transformers puts this file first too.
        return tokenizer

    def encode(self, text: str, special: bool = True) -> list[int]:
        ids: list[int] = self.plain.encode(text, add_special_tokens=special).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.plain.decode(ids)
        return text

    def pieces(self, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids` as it comes. A token may hold part of a character, and its spaces may
        depend on the token before it."""
        known = list(before)
        waiting: list[int] = []
        for token in ids:
            waiting.append(token)
            text = self.decode(known + waiting)
            if text.endswith("\ufffd"):
                continue
            if piece := text[len(self.decode(known)) :]:
                yield piece
                known = waiting
            waiting = []
        if waiting:
            yield self.decode(known + waiting)[len(self.decode(known)) :]

    @functools.cached_property
    def _sentence_settings(self) -> dict[str, Any]:
        return read_settings(self._folder / "config_sentence_transformers.json") | read_settings(
            self._folder / "sentence_bert_config.json"
        )

    @property
    def embedding_length(self) -> int:
        length = self._sentence_settings.get("max_seq_length") or self._settings.get(
            "model_max_length"
        )
        return min(length, self._window) if isinstance(length, int) and length > 0 else self._window

    @functools.cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        tokenizer = self._load()
        side = "left" if self._settings.get("truncation_side") == "left" else "right"
        tokenizer.enable_truncation(self.embedding_length, direction=side)
        return tokenizer

    def encode_to_embed(self, texts: Sequence[str], prefix: str) -> tuple[list[list[int]], int]:
        """Also gives the number of texts that were cut."""
        settings = self._sentence_settings
        if not prefix and settings.get("default_prompt_name"):
            prefix = settings.get("prompts", {}).get(settings["default_prompt_name"], "")
        whole = [prefix + text for text in texts]
        if settings.get("do_lower_case"):
            whole = [text.lower() for text in whole]
        ids, cut = [], 0
        # What is cut off takes memory too, so long texts go a few at a time.
        ends = itertools.accumulate(map(len, whole))
        for _, part in itertools.groupby(zip(ends, whole, strict=True), lambda pair: pair[0] >> 18):
            encodings = self._cutting.encode_batch_fast([text for _, text in part])
            ids += [each.ids for each in encodings]
            cut += sum(bool(each.overflowing) for each in encodings)
        return ids, cut

    @functools.cached_property
    def chat_template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        template = (
            path.read_text("utf-8-sig") if path.exists() else self._settings.get("chat_template")
        )
        if isinstance(template, list):
            template = {each.get("name"): each.get("template") for each in template}.get("default")
        return template if isinstance(template, str) else None

    @functools.cached_property
    def _compiled_template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        return environment.from_string(self.chat_template or "")

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], now: datetime) -> list[int]:
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }
        try:
            text = self._compiled_template.render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse_in_template,
                strftime_now=now.strftime,
                **special,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"generate: the model's chat template fails: {error}") from None
        return self.encode(text, special=False)
