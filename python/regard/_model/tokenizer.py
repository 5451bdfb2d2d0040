"""A model's tokenizer, as Transformers would make it.

tokenizer.json has the steps. Transformers changes some of them, by the tokenizer's class and the
settings in tokenizer_config.json, and adds the tokens that those name.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from regard import _core
from regard._model.gguf_tokenizer import sentencepiece_decoder
from regard._model.settings import Settings

_END = "<|endoftext|>"
_SENTENCEPIECE = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _SENTENCEPIECE | {"sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
_BERT = {x: f"[{x.upper()}]" for x in ("unk", "sep", "pad", "cls", "mask")}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _steps(tokenizer: Tokenizer, kind: type) -> list[Any]:
    whole = tokenizer.pre_tokenizer
    steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    return [step for step in steps if isinstance(step, kind)]


def _as_bert(tokenizer: Tokenizer, settings: Settings) -> None:
    if isinstance(tokenizer.model, models.WordPiece):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, default=True),
            strip_accents=settings.get("strip_accents", bool),
            lowercase=settings.get("do_lower_case", bool, default=True),
        )


def _as_byte_level(tokenizer: Tokenizer, settings: Settings) -> None:
    for step in _steps(tokenizer, pre_tokenizers.ByteLevel):
        step.add_prefix_space = settings.get("add_prefix_space", bool, default=False)


def _as_gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    _as_byte_level(tokenizer, settings)
    if settings.get("add_prefix_space", bool) and _steps(tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()  # Not one space for each part.


def _as_another(tokenizer: Tokenizer, settings: Settings) -> None:
    """For a class that is not listed, the settings that it is given mean what they usually do."""
    names = {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    }
    for key, name in names.items():
        if key in settings.values and isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            given = settings.get(key, bool)
            setattr(tokenizer.normalizer, name, given if name == key else given is not False)
    if "add_prefix_space" in settings.values:
        _as_gpt2(tokenizer, settings)


def _as_sentencepiece(tokenizer: Tokenizer, settings: Settings) -> None:
    if _steps(tokenizer, pre_tokenizers.Metaspace):
        scheme = "always" if settings.get("add_prefix_space", bool, default=True) else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _as_t5(tokenizer: Tokenizer, _settings: Settings) -> None:
    _as_sentencepiece(tokenizer, Settings("", {}))


def _as_its_file(_tokenizer: Tokenizer, _settings: Settings) -> None:
    pass


def _as_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    if _steps(tokenizer, pre_tokenizers.ByteLevel):  # Such files often name this class wrongly.
        return
    spaced = settings.get("add_prefix_space", bool, default=True)
    scheme = "never" if not spaced else "always" if settings.get("legacy", bool) else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(spaced)


# For each class, how it takes its settings, and the special tokens that it has by default.
_CLASSES: dict[str, tuple[Callable[[Tokenizer, Settings], None], dict[str, str]]] = {
    "Bert": (_as_bert, _BERT),
    "GPT2": (_as_gpt2, dict.fromkeys(("unk", "bos", "eos"), _END)),
    "Qwen2": (_as_byte_level, dict.fromkeys(("unk", "eos", "pad"), _END)),
    "Roberta": (_as_gpt2, _ROBERTA),
    "XLMRoberta": (_as_sentencepiece, _ROBERTA),
    "DistilBert": (_as_bert, _BERT),
    "MPNet": (_as_bert, _ROBERTA | {"unk": "[UNK]"}),
    "T5": (_as_t5, {x: _ROBERTA[x] for x in ("eos", "unk", "pad")}),
    "Gemma": (_as_its_file, {x: f"<{x}>" for x in ("unk", "bos", "eos", "pad", "mask")}),
    "Llama": (_as_llama, _SENTENCEPIECE),
    "Another": (_as_another, {}),
}
_WITHOUT_SETTINGS = ("pretrained", "tokenizersbackend")


def _class_of(settings: Settings, config: Settings) -> str | None:
    family = config.get("model_type", str)
    usual = _core.tokenizer_classes.get(family, family)
    named = settings.get("tokenizer_class", str) or config.get("tokenizer_class", str) or usual
    if not named:
        return None
    name = family if family == "qwen2" else named.removesuffix("Fast").removesuffix("Tokenizer")
    name = name.lower().replace("-", "")
    if name in _WITHOUT_SETTINGS:
        return None
    return next((each for each in _CLASSES if each.lower() == name), "Another")


def _token(settings: Settings, key: str, value: Any, **flags: bool) -> AddedToken:
    fields = Settings(settings.name, value if isinstance(value, dict) else {"content": value})
    if not isinstance(content := fields.values.get("content"), str):
        settings.refuse(key, "tokens")
    given = {flag: fields.get(flag, bool) for flag in _TOKEN_FLAGS if flag in fields.values}
    return AddedToken(content, **({k: v for k, v in given.items() if v is not None} | flags))


def _special_tokens(settings: Settings) -> Iterator[tuple[str | None, AddedToken]]:
    """With its name for a chat template, if it has one."""
    for key, value in settings.values.items():
        if key.endswith("_token") and isinstance(value, (str, dict)):
            yield key, _token(settings, key, value, special=True)
        elif key.endswith("_special_tokens") and key != "split_special_tokens":
            listed = settings.get(key, list, dict, default=[])
            for name, each in listed.items() if isinstance(listed, dict) else enumerate(listed):
                named = name if isinstance(name, str) else None
                yield named, _token(settings, key, each, special=True)


def _listed_tokens(folder: Path, settings: Settings, special: set[str]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in settings.values:
        listed = settings.object("added_tokens_decoder")
        if not all(map(str.isdecimal, listed.values)):
            settings.refuse("added_tokens_decoder", "tokens by their ids")
        return {int(key): _token(listed, key, each) for key, each in listed.values.items()}
    older = Settings.read(folder / "added_tokens.json")
    return {
        older.get(text, int, default=0): AddedToken(text, special=text in special)
        for text in older.values
    }


def _from_vocabulary(path: Path, settings: Settings) -> Tokenizer:
    """Early folders of BERT's kin have only the list of word pieces."""
    names = {role: settings.values.get(f"{role}_token") or text for role, text in _BERT.items()}
    unknown, first, last = (_token(settings, x, names[x]).content for x in ("unk", "cls", "sep"))
    try:
        lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
        ids = {text: number for number, text in enumerate(lines)}
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
        tokenizer.post_processor = processors.BertProcessing((last, ids[last]), (first, ids[first]))
    except (UnicodeError, KeyError) as error:
        raise ValueError(f"{str(path)!r} is not a list of word pieces in UTF-8: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def has_token_types(folder: Path, settings: Settings) -> bool:
    """Whether Transformers tells the model which text of a pair each token is in."""
    inputs = settings.get("model_input_names", list)
    if inputs is not None:
        return "token_type_ids" in inputs
    return _class_of(settings, Settings.read(folder / "config.json")) in ("Bert", "Another")


def _read(path: Path, kind: str | None, settings: Settings) -> Tokenizer:
    if not path.exists():
        if kind in ("Bert", "DistilBert") and path.with_name("vocab.txt").exists():
            return _from_vocabulary(path.with_name("vocab.txt"), settings)
        raise ValueError(f"{str(path.parent)!r} has no tokenizer.json, which text needs")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{str(path)!r} is not a tokenizer: {error}") from None
    return tokenizer


def load_tokenizer(
    file: Path, folder: Path, settings: Settings
) -> tuple[Tokenizer, dict[str, str]]:
    """It still pads and cuts as its file says. Also gives the special tokens by name."""
    name = _class_of(settings, Settings.read(folder / "config.json"))
    tokenizer = _read(file, name, settings)
    tokens: dict[str, AddedToken] = {}
    if name:
        apply, defaults = _CLASSES[name]
        apply(tokenizer, settings)
        tokens = {
            f"{role}_token": AddedToken(text, special=True)
            for role, text in defaults.items()
            if f"{role}_token" not in settings.values and tokenizer.token_to_id(text) is not None
        }
    files = [settings]
    if "added_tokens_decoder" not in settings.values:
        files.append(Settings.read(folder / "special_tokens_map.json"))
    found = [pair for file in files for pair in _special_tokens(file)]
    tokens |= {name: token for name, token in found if name}
    special = [*tokens.values(), *(token for name, token in found if not name)]

    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = _listed_tokens(folder, settings, {token.content for token in special})
    overrides = "added_tokens_decoder" in settings.values
    named = {token.content for token in tokens.values()}
    for token in listed.values():
        token.special = token.special or token.content in named
    tokenizer.add_tokens(
        [listed[at] for at in sorted(listed) if overrides or listed[at].content not in present]
    )
    present |= {token.content for token in listed.values()}
    tokenizer.add_tokens([token for token in special if token.content not in present])
    tokenizer.encode_special_tokens = settings.get("split_special_tokens", bool, default=False)
    return tokenizer, {name: token.content for name, token in tokens.items()}
