"""The tokenizer that a GGUF file describes, as the one that the file was converted from."""

import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from regard import _core
from regard._model.folder import gguf_parts
from regard._model.settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"
_ADVICE = "Give the model's own as tokenizer="


def _words(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a byte-level tokenizer splits text, by the file's name for that. None is GPT-2's way.
_PATTERNS: dict[str, str | None] = {
    **dict.fromkeys(("gpt-2", "roberta-bpe", "smollm", "starcoder", "refact")),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe"), _words(r"\p{N}{1,3}")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _words(r"\p{N}")),
    "tekken": _CASED_WORDS,
}
_SPLIT_DIGITS = ("smollm", "starcoder", "refact")
_COMPOSE = ("qwen2", "deepseek-r1-qwen")
# These take a word that is a token whole, and start a text with their token for that.
_LIKE_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "tekken")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}


def sentencepiece_decoder(spaced: bool) -> Any:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)


class GgufTokenizer:
    def __init__(self, path: Path) -> None:
        first = Path(gguf_parts(str(path))[0])
        values = _core.gguf_tokenizer(os.fsencode(first if first.exists() else path))
        self._settings = Settings(repr(str(path)), values)
        self.chat_template: str | None = self._settings.get("tokenizer.chat_template", str)

    def _get(self, key: str, *kinds: type, default: Any = None) -> Any:
        return self._settings.get(f"tokenizer.ggml.{key}", *kinds, default=default)

    def _list(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        values: list[Any] = self._get(key, list, default=[])
        if not values or type(values[0]) not in kinds or length not in (None, len(values)):
            self._settings.refuse(f"tokenizer.ggml.{key}", f"a whole list. {_ADVICE}")
        return values

    def _byte_level(self, vocabulary: dict[str, int]) -> Tokenizer:
        name = self._get("pre", str)
        if name not in _PATTERNS:
            self._settings.refuse("tokenizer.ggml.pre", f"one of {', '.join(_PATTERNS)}. {_ADVICE}")
        merges = [tuple(merge.split(" ", 1)) for merge in self._list("merges", str)]
        # A pair that is not in the vocabulary would make the library panic.
        merges = [
            x for x in merges if len(x) == 2 and all(map(vocabulary.__contains__, (*x, "".join(x))))
        ]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _LIKE_LLAMA_3))
        pattern = _PATTERNS[name]
        steps: list[Any] = (
            [splitters.Digits(individual_digits=True)] if name in _SPLIT_DIGITS else []
        )
        steps += [splitters.Split(Regex(pattern), "isolated")] if pattern else []
        steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not pattern))
        tokenizer.pre_tokenizer = splitters.Sequence(steps)
        tokenizer.normalizer = normalizers.NFC() if name in _COMPOSE else None
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, tokens: list[str], kinds: list[int], unknown: str | None) -> Tokenizer:
        """Its merges follow from the scores of the tokens that they make."""
        scores = self._list("scores", float, int, length=len(tokens))
        vocabulary = {token: number for number, token in enumerate(tokens)}
        merges = sorted(
            (-scores[number], number, cut)
            for number, token in enumerate(tokens)
            if kinds[number] == _NORMAL and len(token) <= 256
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        )
        pairs = [(tokens[number][:cut], tokens[number][cut:]) for _, number, cut in merges]
        tokenizer = Tokenizer(
            models.BPE(vocabulary, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        spaced = self._get("add_space_prefix", bool, default=True)
        marks = [normalizers.Prepend(_SPACE)] * spaced + [normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(marks)
        tokenizer.decoder = sentencepiece_decoder(spaced)
        return tokenizer

    def _wordpiece(self, tokens: list[str], kinds: list[int], unknown: str | None) -> Tokenizer:
        """The file marks the pieces that start a word, and BERT those that go on with one."""
        for number, token in enumerate(tokens):
            if kinds[number] != _CONTROL:
                tokens[number] = token[1:] if token.startswith(_SPACE) else f"##{token}"
        vocabulary = {token: number for number, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown or "[UNK]"))
        cased = any(x.isalpha() and x.isascii() and not x.islower() for x in tokens)
        lowers = self._get("normalizer.lowercase", bool, default=not cased)
        strips = self._get("normalizer.strip_accents", bool)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def _ids(self, vocabulary: int) -> dict[str, int]:
        """Of the special tokens, by their roles."""
        usual = {
            "llama": {"unk": 0, "bos": 1, "eos": 2},
            "bert": {"unk": 100, "bos": self._get("cls_token_id", int, default=101), "sep": 102},
        }.get(self._get("model", str), {})
        given = {
            role: self._get(f"{key}_token_id", int, default=usual.get(role, -1))
            for role, key in _ROLES.items()
        }
        return {role: number for role, number in given.items() if 0 <= number < vocabulary}

    def _frame(self, kind: str, ids: dict[str, int], tokens: list[str]) -> Any:
        starts = kind != "gpt2" or self._get("pre", str) in _LIKE_LLAMA_3
        before = ["bos"] * self._get("add_bos_token", bool, default=starts)
        after = ["eos"] * self._get("add_eos_token", bool, default=False)
        if kind == "bert":
            before, after = ["bos"], ["sep"]
        if missing := [role for role in before + after if role not in ids]:
            self._settings.refuse(f"tokenizer.ggml.{_ROLES[missing[0]]}_token_id", "a token's id")
        special = [{"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in before + after]
        return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=special)

    def build(self) -> Tokenizer:
        kind = self._get("model", str)
        if kind not in ("gpt2", "llama", "bert"):
            self._settings.refuse("tokenizer.ggml.model", f"gpt2, llama or bert. {_ADVICE}")
        tokens = self._list("tokens", str)
        kinds = self._list("token_type", int, length=len(tokens))
        ids = self._ids(len(tokens))
        unknown = tokens[ids["unk"]] if "unk" in ids else None
        if kind == "gpt2":
            tokenizer = self._byte_level({token: number for number, token in enumerate(tokens)})
        else:
            make = self._sentencepiece if kind == "llama" else self._wordpiece
            tokenizer = make(tokens, kinds, unknown)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=each != _USER_DEFINED, normalized=False)
                for token, each in zip(tokens, kinds, strict=True)
                if each in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        tokenizer.post_processor = self._frame(kind, ids, tokens)
        return tokenizer

    def special_tokens(self, tokenizer: Tokenizer) -> dict[str, str]:
        """By the names that a chat template knows them by."""
        ids = self._ids(tokenizer.get_vocab_size())
        named = {f"{role}_token": tokenizer.id_to_token(number) for role, number in ids.items()}
        return {name: token for name, token in named.items() if token is not None}
