"""From texts to the ids that are embedded, as a model's sentence-transformers files say."""

import itertools
import re
from collections.abc import Callable, Sequence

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
        self.module.review("sentence_bert_config.json")
        self.processing.review("processing_kwargs")
        for name in ("model_kwargs", "model_args", "config_kwargs", "config_args"):
            self.module.object(name).review("model_kwargs")
        for call in self.calls:
            call.review("processing_kwargs/text")
        text = self.module.object("modality_config").object("text")
        for key, usual in (("method", "forward"), ("method_output_name", "last_hidden_state")):
            if text.get(key, str, default=usual) != usual:
                text.refuse(key, usual)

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


class Embedder:
    def __init__(
        self, settings: EmbeddingSettings, tokens_with: Callable[[Settings | None], Tokens]
    ) -> None:
        settings.review()
        lowers = settings.module.get("do_lower_case", bool)
        changed = settings.tokenizer.values or lowers
        tokens = tokens_with(settings.tokenizer if changed else None)
        self._tokenizer, self._cuts_start = tokens.plain, tokens.cuts_start
        self._prompt = settings.default_prompt()
        if lowers:
            steps = filter(None, (normalizers.Lowercase(), tokens.plain.normalizer))
            tokens.plain.normalizer = normalizers.Sequence(list(steps))
        framed = settings.of_call("add_special_tokens", bool)
        self._frame = frame(tokens.plain) if framed else ([], [])
        self._cuts = settings.cuts
        self._room = max(settings.length - sum(map(len, self._frame)), 0)
        if purpose := settings.purpose():
            warn([f"this model is for {purpose}, so its embeddings may be of little use"])
        modalities = settings.module.get("modality_config", dict, default={})
        if "message" in modalities or (not settings.is_listed and tokens.chat_template):
            warn(
                [
                    "sentence-transformers would put each text in this model's chat template, and "
                    "Regard embeds the text as it is, so their vectors differ"
                ]
            )

    def encode(self, texts: Sequence[str], prefix: str | None) -> tuple[list[list[int]], list[int]]:
        """Also gives the indices of the texts that were cut."""
        start, room = self._prompt if prefix is None else prefix, self._room
        parts = [enough_of(self._tokenizer, start + x, room, self._cuts_start) for x in texts]
        is_cut = [len(part) < len(start) + len(x) for part, x in zip(parts, texts, strict=True)]
        before, after = self._frame
        encoded: list[list[int]] = []
        ends = itertools.accumulate(map(len, parts))
        for _, group in itertools.groupby(zip(ends, parts, strict=True), lambda x: x[0] >> 18):
            batch = [part for _, part in group]  # A few at a time, for the memory.
            for each in self._tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                ids = each.ids
                is_cut[len(encoded)] |= len(ids) > room
                first = max(len(ids) - room, 0) if self._cuts_start else 0
                encoded.append(before + ids[first : first + room] + after)
        cut = [at for at, each in enumerate(is_cut) if each]
        if cut and not self._cuts:
            raise ValueError(
                "Model.embed: a text is longer than the model's window, and its "
                "processing_kwargs turn truncation off"
            )
        return encoded, cut
