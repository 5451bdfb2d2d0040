"""From texts and pairs of them to the ids that a classifier reads."""

import itertools
from collections.abc import Callable, Sequence

from regard._model.embedding import Cutter, EmbeddingSettings
from regard._model.long_text import frame
from regard._model.settings import Settings
from regard._model.tokens import Tokens


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text loses its tokens first, and gets the spare one if `room` is odd."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


class PairEncoder:
    def __init__(
        self, settings: EmbeddingSettings, tokens_with: Callable[[Settings | None], Tokens]
    ) -> None:
        settings.review_module("sequence-classification", "scores", "logits")
        if settings.wants_chat:
            settings.module.refuse("modality_config", "plain text, without a chat template")
        if settings.of_call("truncation", bool, str) in ("only_first", "only_second"):
            settings.processing.refuse("text", "the truncation longest_first")
        self._cutter = cutter = Cutter(settings, tokens_with)
        plain = cutter.tokens.plain
        self._frame = frame(plain) if cutter.is_framed else ([], [])
        sample = plain.encode("a", "b", add_special_tokens=cutter.is_framed)
        types = sample.type_ids if cutter.tokens.has_token_types else [0] * len(sample)
        tokens = zip(sample.sequence_ids, sample.ids, types, strict=True)
        # For each run of a pair's tokens: the text that it is, or else its own ids; and its type.
        self._template = [
            (text, [token[1] for token in run], kind)
            for (text, kind), run in itertools.groupby(tokens, lambda token: token[::2])
        ]
        self._special = sum(len(ids) for text, ids, _ in self._template if text is None)

    def encode(
        self, inputs: Sequence[tuple[str, ...]], length: int | None = None
    ) -> tuple[list[list[int]], list[int], list[int]]:
        """Each input's ids, all their token types in one list, and the indices of those cut."""
        cutter, (before, after) = self._cutter, self._frame
        rooms = {1: cutter.room(length, len(before + after)), 2: cutter.room(length, self._special)}
        texts = list(dict.fromkeys(itertools.chain.from_iterable(inputs)))  # A query comes once.
        found = dict(zip(texts, cutter.tokenize(texts, max(rooms.values())), strict=True))
        encoded, types, cut = [], [], []
        for at, own in enumerate(inputs):
            parts, counts = zip(*(found[text] for text in own), strict=True)
            room = rooms[len(own)]
            if sum(counts) > room:
                cut.append(at)
            if len(own) == 1:
                runs = [(before + cutter.cut(parts[0], room) + after, 0)]
            else:
                kept = list(map(cutter.cut, parts, _shares(counts[0], counts[1], room)))
                runs = [
                    (x if text is None else kept[text], kind) for text, x, kind in self._template
                ]
            encoded.append([token for ids, _ in runs for token in ids])
            types += [kind for ids, kind in runs for _ in ids]
        return encoded, types, cutter.allow("Model.classify", cut)
