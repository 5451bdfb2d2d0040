"""From texts to the ids that are embedded, as a model's sentence-transformers files say."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from tokenizers import normalizers

from regard._model.folder import SENTENCE_CONFIGS, Folder
from regard._model.long_text import enough_of, frame
from regard._model.settings import Settings, warn
from regard._model.tokens import Tokens

_PURPOSES = {
    "ForSequenceClassification": "scoring or classifying texts, as a reranker does",
    "CrossEncoder": "scoring pairs of texts, as a reranker does",
    "ForTokenClassification": "labelling tokens",
    "ForQuestionAnswering": "finding answers in a text",
    "ForMultipleChoice": "choosing among texts",
    "SparseEncoder": "sparse embeddings",
    "MultiVectorEncoder": "a vector for each token",
}


class EmbeddingSettings:
    def __init__(self, folder: Folder, window: int) -> None:
        self.folder = folder
        self.is_listed = (folder.path / "modules.json").exists()
        self.model = Settings.read(folder.path / "config_sentence_transformers.json")
        files = (Settings.read(folder.path / name) for name in SENTENCE_CONFIGS)
        self.module = next((file for file in files if file.values), Settings("", {}))
        older = "tokenizer_args" in self.module.values
        self.tokenizer = self.module.object("tokenizer_args" if older else "processor_kwargs")
        self.processing = self.module.object("processing_kwargs")
        self.calls = [self.processing.object(name) for name in ("common", "text")]
        own = Settings.read(folder.path / "tokenizer_config.json")
        lengths = [
            *((call, "max_length") for call in self.calls),
            (self.tokenizer, "model_max_length"),
            (self.module, "max_seq_length"),
            (own, "model_max_length"),
            (own, "max_len"),
        ]
        given = (settings.get(key, int, float, default=0) for settings, key in lengths)
        self.cuts = self.of_call("truncation", bool, str) not in (False, "do_not_truncate")
        first = next((each for each in given if each >= 1), window)
        self.length = int(min(first, window)) if self.cuts else window
        self.window = window

    def of_call(self, key: str, *kinds: type) -> object:
        given = (call.get(key, *kinds) for call in self.calls)
        return next((each for each in given if each is not None), True)

    def default_prompt(self) -> str:
        name = self.model.get("default_prompt_name", str)
        prompts = self.model.object("prompts")
        if name and name not in (*prompts.values, "query", "document"):
            self.model.refuse("default_prompt_name", "the name of one of its prompts")
        return str(prompts.get(name or "", str, default=""))

    def _classes(self) -> list[str]:
        config = Settings.read(self.folder.path / "config.json")
        return list(map(str, config.get("architectures", list, default=[])))

    def review(self) -> None:
        for name in sorted(self.folder.unknown):
            if name != "modules.json" and "/" not in name:
                continue
            cause = (
                f"the cache has no {name} for this model, and the Hugging Face Hub cannot be asked "
                "for it: load the model once while online, or give its folder, "
                f"{str(self.folder.path)!r}, if it has no such file"
            )
            # A model with a head of its own seldom has such files.
            if self.is_listed or not any(re.search("For|Head", x) for x in self._classes()):
                raise ValueError(f"Model.embed: {cause}")
            warn([cause])
        self.review_module("feature-extraction", "token_embeddings", "last_hidden_state")

    def review_module(self, task: str, output: str, method_output: str) -> None:
        """Refuses a transformer that is set up for other work than this."""
        self.module.review("sentence_bert_config.json")
        self.processing.review("processing_kwargs")
        for name in ("model_kwargs", "model_args", "config_kwargs", "config_args"):
            self.module.object(name).review("model_kwargs")
        for call in self.calls:
            call.review("processing_kwargs/text")
        text = self.module.object("modality_config").object("text")
        for settings, key, usual in (
            (self.module, "transformer_task", task),
            (self.module, "module_output_name", output),
            (text, "method", "forward"),
            (text, "method_output_name", method_output),
        ):
            if settings.get(key, str, default=usual) != usual:
                settings.refuse(key, usual)

    @property
    def wants_chat(self) -> bool:
        return "message" in self.module.get("modality_config", dict, default={})

    def purpose(self) -> str | None:
        """What the model is for, if that is not embedding."""
        kinds = [self.model.get("model_type", str, default="")]
        if not self.is_listed:
            kinds += self._classes()
        return next(
            (
                f"{use} ({kind})"
                for kind in kinds
                for end, use in _PURPOSES.items()
                if kind.endswith(end)
            ),
            None,
        )


class Cutter:
    """Tokenizes no more of a text than the model can take."""

    def __init__(
        self, settings: EmbeddingSettings, tokens_with: Callable[[Settings | None], Tokens]
    ) -> None:
        self.settings = settings
        lowers = settings.module.get("do_lower_case", bool)
        changed = settings.tokenizer.values or lowers
        self.tokens = tokens = tokens_with(settings.tokenizer if changed else None)
        if lowers:
            steps = filter(None, (normalizers.Lowercase(), tokens.plain.normalizer))
            tokens.plain.normalizer = normalizers.Sequence(list(steps))
        self.is_framed = bool(settings.of_call("add_special_tokens", bool))

    def room(self, length: int | None, special_tokens: int) -> int:
        """For a text's own tokens. `length` takes the place of the folder's."""
        most = self.settings.length if length is None else min(length, self.settings.window)
        return max(most - special_tokens, 0)

    def tokenize(self, texts: Sequence[str], room: int) -> Iterator[tuple[list[int], int]]:
        """Each text's ids, up to `room` of them, and how many it has. For a text that goes on far
        past `room`, that is an estimate."""
        plain = self.tokens.plain
        parts = [enough_of(plain, text, room + 1, self.tokens.cuts_start) for text in texts]
        ends = itertools.accumulate(map(len, parts))
        for _, group in itertools.groupby(
            zip(ends, parts, texts, strict=True), lambda x: x[0] >> 18
        ):
            _, batch, wholes = zip(*group, strict=True)  # A few at a time, for the memory.
            encodings = plain.encode_batch_fast(batch, add_special_tokens=False)
            for encoding, part, whole in zip(encodings, batch, wholes, strict=True):
                count = len(encoding)
                if len(part) < len(whole):
                    count = max(count * len(whole) // len(part), room + 1)
                yield self.cut(encoding.ids, room), count

    def cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.tokens.cuts_start else ids[:count]

    def allow(self, function: str, cut: list[int]) -> list[int]:
        if cut and not self.settings.cuts:
            raise ValueError(
                f"{function}: a text is longer than the model's window, and its "
                "processing_kwargs turn truncation off"
            )
        return cut


class Embedder:
    def __init__(
        self, settings: EmbeddingSettings, tokens_with: Callable[[Settings | None], Tokens]
    ) -> None:
        settings.review()
        self._cutter = cutter = Cutter(settings, tokens_with)
        self._prompt = settings.default_prompt()
        self._frame = frame(cutter.tokens.plain) if cutter.is_framed else ([], [])
        if purpose := settings.purpose():
            warn([f"this model is for {purpose}, so its embeddings may be of little use"])
        if settings.wants_chat or (not settings.is_listed and cutter.tokens.chat_template):
            warn(
                [
                    "sentence-transformers would put each text in this model's chat template, and "
                    "Regard embeds the text as it is, so their vectors differ"
                ]
            )

    def encode(
        self, texts: Sequence[str], prefix: str | None, length: int | None = None
    ) -> tuple[list[list[int]], list[int]]:
        """Also gives the indices of the texts that were cut."""
        start = self._prompt if prefix is None else prefix
        before, after = self._frame
        room = self._cutter.room(length, len(before) + len(after))
        found = list(self._cutter.tokenize([start + text for text in texts], room))
        cut = [at for at, (_, count) in enumerate(found) if count > room]
        return [before + ids + after for ids, _ in found], self._cutter.allow("Model.embed", cut)

    def prompt_tokens(self, prefix: str | None) -> int:
        """How many tokens of each text belong to the prompt, with those that go before it."""
        if not (self._prompt if prefix is None else prefix):
            return 0
        (ids,), _ = self.encode([""], prefix)
        special = self._cutter.tokens.plain.get_added_tokens_decoder()
        return len(ids) - any(x in special and special[x].special for x in ids[-1:])
