"""Runs a model, and measures its heads."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._inspection import attention_weights
from regard._model.long_text import frame
from regard._report.choosing import subject_of
from regard._report.figures import Alignment, Overlay, head_maps
from regard._report.heads import HeadSummary, is_causal, repeat_scores, role_of, text_scores
from regard._report.page import Pictures
from regard._report.passage import Passage, pieces_of
from regard._report.report import HeadReport
from regard._report.subjects import NO_HEAD, Heads, Subject, refuse_other_attention
from regard._scalars import flag, integer, refuse_type
from regard._scalars import text as checked_text

_PROBES = 3
_PROBE_TOKENS = 40

progress: ContextVar[Callable[[str, int, int], None]] = ContextVar(
    "progress", default=lambda *_: None
)
"""Is told what is going on, how many steps of it are done, and how many there are."""


def _probe(subject: Subject, seed: int) -> dict[int, NDArray[Any]]:
    """For each layer (H, 2): its duplicate-token and induction scores on repeated random tokens."""
    tokenizer = subject.tokenizer
    before, after = frame(tokenizer)
    plain = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.get_added_tokens_decoder()))
    count = min(_PROBE_TOKENS, len(plain) - 1, (subject.window - len(before + after) - 1) // 2)
    if count < 2:
        return {}
    second = range(len(before) + 1 + count, len(before) + 1 + 2 * count)
    random = np.random.default_rng(seed)
    found: dict[int, list[NDArray[Any]]] = defaultdict(list)
    for _ in range(_PROBES):
        first, *tokens = random.choice(plain, count + 1, replace=False).tolist()
        subject.observe(
            [*before, first, *tokens, *tokens, *after],
            lambda x: found[x.layer].append(repeat_scores(x.q, x.k, x.options, second)),
        )
    return {layer: np.mean(scores, 0) for layer, scores in found.items()}


def _ablations(subject: Subject, ids: Any, heads: list[HeadSummary]) -> list[float]:
    """The rise in loss, or one less the cosine between the embeddings."""
    whole = subject.measure(ids, NO_HEAD)
    changes = []
    for done, head in enumerate(heads):
        progress.get()("Ablating", done, len(heads))
        without = subject.measure(ids, (head.layer, head.head))
        if subject.generates:
            changes.append(float(without - whole))
        else:
            a, b = np.asarray([whole, without], np.float64)
            changes.append(float(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b)))
    return changes


class _Reading:
    """One pass over the input."""

    def __init__(
        self, passage: Passage | None, pair: Any, probed: dict[int, Any], overlay: Overlay | None
    ) -> None:
        self._overlay = overlay
        self._passage = passage
        self._pair = pair
        self._probed = probed
        self._done = 0
        self.heads: list[HeadSummary] = []
        self.pictures = Pictures()
        self.pair_tokens: tuple[list[int], list[int]] | None = None

    def observe(self, heads: Heads) -> None:
        layer, q, k, _, _, options = heads
        progress.get()("Reading", self._done, len(self._probed))
        length = q.shape[1]
        if length < 2 or self.pictures.length not in (0, length):
            raise ValueError(
                f"inspect: layer {layer} has {length} tokens, "
                "expected at least 2, and as many as the other layers"
            )
        separators = self._passage.separators if self._passage else []
        scores, stats = text_scores(q, k, options, separators, self.pictures.top_count(length))
        if not np.isfinite(scores["entropy"]).all():
            raise ValueError(f"inspect: layer {layer} has weights that are not numbers")
        if self._probed:
            scores["duplicate_token"], scores["induction"] = self._probed[layer].T
        if self._passage and self._pair:
            self.pair_tokens = self.pair_tokens or self._passage.pair(
                self._pair, is_causal(options)
            )
            rows, keys = self.pair_tokens
            weights = np.asarray(attention_weights(q, k, rows=rows, **options))
            scores["pair"] = weights[..., keys].sum(2).mean(1)
        for head in range(len(q)):
            own = {name: float(values[head]) for name, values in scores.items()}
            self.heads.append(HeadSummary(layer=layer, head=head, role=role_of(own), **own))
        self.pictures.add(q, k, options, stats)
        if self._overlay is not None:
            self._overlay.add(heads, stats)
        self._done += 1


def _passage(subject: Subject, text: Any, max_tokens: int | None) -> Passage:
    most = None if max_tokens is None else integer("inspect", "max_tokens", max_tokens, 2)
    passage = Passage(
        subject.tokenizer, checked_text("inspect", "text", text), most, subject.window
    )
    length = len(passage.ids)
    if length > subject.window or not (passage.is_whole or most):
        raise ValueError(
            f"inspect: the text has {length:,} tokens{'' if passage.is_whole else ' or more'}, "
            "expected at most the model's window of "
            f"{subject.window:,}: cut it with max_tokens (--max-tokens)"
        )
    if length < 2 or not text.strip():
        found = "has a single token or none" if text.strip() else "is blank"
        raise ValueError(f"inspect: the text {found}, expected at least 2 tokens")
    return passage


def _labels(subject: Subject, inputs: Any, length: int) -> list[str]:
    """The tokens' own text if each position has one, and otherwise their numbers."""
    ids = np.asarray(inputs.get("input_ids", ())).reshape(-1).tolist()
    if subject.tokenizer is None or len(ids) != length:
        return [f" {at}" for at in range(length)]
    return pieces_of(subject.tokenizer, ids)


def inspect(
    model: Any,
    text: str | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    pair: Sequence[str] | None = None,
    ablate: bool = False,
    detail: Iterable[tuple[int, int]] = (),
    max_tokens: int | None = None,
    seed: int = 0,
    target: str | None = None,
    maps: Mapping[str, Any] | None = None,
) -> HeadReport:
    """Measures what each head of a model does with a text.

    Args:
        model: A `regard.Model`, or a Transformers model with `attn_implementation="regard"`.
        text: For a Transformers model it may also be the inputs of one example, such as an image's.
        tokenizer: A Transformers model's own.
        pair: Two words of the text, to rank the heads by the weight from the first to the second.
            "it#2" is the second "it".
        ablate: Ranks the heads by how far the loss or the embedding moves without each. That runs
            the model once for each head.
        detail: (layer, head) pairs whose tokens the page shows even for a long text.
        max_tokens: Reads only so many. Otherwise a text past the model's window is an error.
        seed: Of the random tokens that find induction and duplicate-token heads.
        target: For an encoder-decoder, its output. The page then aligns that with the input.
        maps: Arrays (layers, heads) by their titles, as `patch_heads` gives them, for the page.
    """
    is_text = not isinstance(text, Mapping)
    subject = subject_of("inspect", model, tokenizer, is_text)
    if pair is not None:
        if isinstance(pair, str) or len(pair) != 2 or not is_text:
            refuse_type("inspect", "pair", pair, "two words of the text")
        pair = (checked_text("inspect", "pair", pair[0]), checked_text("inspect", "pair", pair[1]))
    try:
        chosen = [(layer, head) for layer, head in detail]
    except (TypeError, ValueError):
        raise TypeError("inspect: expected detail to be a list of (layer, head) pairs") from None
    ablate, seed = flag("inspect", "ablate", ablate), integer("inspect", "seed", seed, 0)
    passage = _passage(subject, text, max_tokens) if is_text else None
    ids = passage.ids if passage else text
    if isinstance(text, Mapping):
        mask = text.get("attention_mask")
        if any(isinstance(text.get(name), list) for name in ("input_ids", "attention_mask")):
            raise TypeError('inspect: the inputs are lists, expected return_tensors="pt"')
        if max_tokens is not None or (mask is not None and not mask.all()):
            raise ValueError(
                "inspect: the inputs are padded, or max_tokens is given: expected neither"
            )

    alignment = None
    if target is not None:
        alignment = Alignment()
        alignment.targets = subject.observe_target(
            ids, checked_text("inspect", "target", target), alignment.add
        )
    overlay = Overlay.of(text, subject.patch_size)
    probed = _probe(subject, seed) if subject.tokenizer else {}
    for layer, head in chosen:
        if probed and not (layer in probed and head in range(len(probed[layer]))):
            raise ValueError(f"inspect: the model has no head {layer}.{head}")
    reading = _Reading(passage, pair, probed, overlay)
    subject.observe(ids, reading.observe)
    heads = reading.heads
    if not heads:
        raise refuse_other_attention("inspect")
    figures = head_maps(maps or {}, heads)
    if ablate:
        changes = _ablations(subject, ids, heads)
        heads = [dataclasses.replace(h, ablation=c) for h, c in zip(heads, changes, strict=True)]
    tokens = passage.pieces if passage else _labels(subject, text, reading.pictures.length)
    notes = {
        "pair": reading.pair_tokens,
        "ablation": ("loss" if subject.generates else "embedding") if ablate else None,
        "headMaps": figures,
        "alignment": alignment and alignment.data(),
        "overlay": overlay and overlay.data(),
    }
    return HeadReport._make(
        subject.name, tokens, heads, notes, reading.pictures.choose(heads, chosen)
    )
