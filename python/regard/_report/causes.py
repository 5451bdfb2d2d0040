"""What heads do to a model's next token. docs/causes.md describes these."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._inspection import attention_weights
from regard._report.choosing import subject_of, tokens_of
from regard._report.subjects import Heads, Run, Subject, refuse_other_attention
from regard._scalars import integer, refuse_type

Metric = Callable[[NDArray[np.float32]], Any]


def _decoder(function: str, model: Any, tokenizer: Any) -> Subject:
    subject = subject_of(function, model, tokenizer)
    if not subject.generates:
        raise ValueError(f"{function}: the model is {subject.name}, expected a decoder alone")
    return subject


def _texts(function: str, subject: Subject, name: str, texts: Any) -> list[list[int]]:
    given = [texts] if isinstance(texts, str) else list(texts)
    if not given:
        raise ValueError(f"{function}: {name} is empty, expected at least one text")
    return [tokens_of(function, subject, f"{name}[{at}]", text) for at, text in enumerate(given)]


def _score(function: str, metric: Metric, logits: NDArray[Any]) -> float:
    value = np.asarray(metric(logits))
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise TypeError(f"{function}: the metric gives {value!r:.60}, expected one number")
    return float(value.item())


def _rows(run: Run, texts: list[list[int]], positions: Any) -> NDArray[np.bool_]:
    """Which of the run's rows are at these positions."""
    listed = [range(len(ids)) for ids in texts] if positions is None else list(positions)
    if all(isinstance(each, numbers.Integral) for each in listed):
        listed = [listed] * len(texts)
    if len(listed) != len(texts):
        raise ValueError(f"patch_heads: positions has {len(listed)} lists, expected {len(texts)}")
    chosen = np.zeros(run.rows, bool)
    for start, ids, own in zip(run.starts, texts, listed, strict=True):
        for position in own:
            at = integer("patch_heads", "a position", position, -len(ids), len(ids) - 1)
            chosen[start + at % len(ids)] = True
    return chosen


def _outputs(function: str, run: Run, keep: Callable[[Any], Any], whole: bool = False) -> Any:
    """What `keep` makes of each layer's heads' outputs."""
    kept: dict[int, Any] = {}

    def record(layer: int, out: NDArray[Any], _rows: Any) -> None:
        if layer in kept:
            raise ValueError(f"{function}: layer {layer} attends twice, expected once")
        kept[layer] = keep(out)

    run.logits(record, whole=whole)
    if not kept:
        raise refuse_other_attention(function)
    return kept


def patch_heads(
    model: Any,
    clean: Sequence[str],
    corrupted: Sequence[str],
    metric: Metric,
    *,
    positions: Sequence[int] | Sequence[Sequence[int]] | None = None,
    tokenizer: Any = None,
) -> NDArray[np.float64]:
    """Puts each head's output on the clean texts into a run on the corrupted ones, in turn.

    Args:
        model: A decoder, as a `regard.Model` or a Transformers model on the "regard" back end.
        clean: Each has as many tokens as its partner in `corrupted`.
        metric: Turns the logits after each text, a NumPy array (pairs, vocabulary), into a number.
        positions: The tokens at which to patch, for all pairs or for each. -1 is the last. The
            default is all.
        tokenizer: A Transformers model's own.

    Returns:
        (layers, heads): the metric with that head patched, and NaN where a layer has no such head.
    """
    function = "patch_heads"
    subject = _decoder(function, model, tokenizer)
    sources = _texts(function, subject, "clean", clean)
    texts = _texts(function, subject, "corrupted", corrupted)
    if len(sources) != len(texts):
        raise ValueError(f"{function}: clean has {len(sources)} texts, expected {len(texts)}")
    for at, (source, text) in enumerate(zip(sources, texts, strict=True)):
        if len(source) != len(text):
            raise ValueError(
                f"{function}: clean[{at}] has {len(source)} tokens, "
                f"expected {len(text)} like corrupted[{at}]"
            )
    run = subject.run(texts)
    chosen = _rows(run, texts, positions)
    outputs = _outputs(function, subject.run(sources), np.copy)
    _score(function, metric, run.logits(lambda *_: None))  # It also keeps each layer's input.

    def patched(layer: int, head: int) -> float:
        def edit(number: int, out: NDArray[Any], rows: Any) -> None:
            if number == layer:
                out[chosen[rows], head] = outputs[layer][chosen[rows], head]

        return _score(function, metric, run.logits(edit, start=layer))

    scores = np.full((max(outputs) + 1, max(x.shape[1] for x in outputs.values())), np.nan)
    for layer, out in outputs.items():
        scores[layer, : out.shape[1]] = [patched(layer, head) for head in range(out.shape[1])]
    return scores


def ablate_heads(
    model: Any,
    texts: Sequence[str],
    heads: Iterable[tuple[int, int]],
    metric: Metric,
    *,
    mean_of: Sequence[str] | None = None,
    tokenizer: Any = None,
) -> float:
    """The metric on `texts` with the outputs of all these (layer, head) pairs replaced.

    They become 0, or with `mean_of` their means over all tokens of those texts. The other arguments
    are as in `patch_heads`.
    """
    function = "ablate_heads"
    subject = _decoder(function, model, tokenizer)
    run = subject.run(_texts(function, subject, "texts", texts))
    try:
        pairs = [(layer, head) for layer, head in heads]
    except (TypeError, ValueError):
        raise TypeError(f"{function}: expected heads to be (layer, head) pairs") from None
    chosen = {
        (integer(function, "a layer", x, 0), integer(function, "a head", y, 0)) for x, y in pairs
    }
    means = None
    if mean_of is not None:
        others = _texts(function, subject, "mean_of", mean_of)
        reference = subject.run(others)
        real = _rows(reference, others, None)
        means = _outputs(function, reference, lambda out: out[real].mean(0, np.float64), whole=True)
    seen: set[tuple[int, int]] = set()

    def edit(layer: int, out: NDArray[Any], _rows: Any) -> None:
        for head in range(out.shape[1]):
            seen.add((layer, head))
            if (layer, head) in chosen:
                out[:, head] = 0 if means is None else means[layer][head]

    logits = run.logits(edit)
    if not seen:
        raise refuse_other_attention(function)
    if missing := sorted(chosen - seen):
        raise ValueError(f"{function}: the model has no head {missing[0][0]}.{missing[0][1]}")
    return _score(function, metric, logits)


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """The logit is `heads.sum() + rest`."""

    heads: NDArray[np.float32]
    """(layers, heads)"""
    rest: float
    """From the embedding, the feed-forward layers and all biases."""


def attribute(model: Any, text: str, token: Any, *, tokenizer: Any = None) -> Attribution:
    """Each head's direct share of a token's logit after `text`: what it adds to the last position's
    state, taken through the final norm at the scale that this has in the run.

    `token` is an id, the text of one token, or a pair of those for the first's logit less the
    second's. The other arguments are as in `patch_heads`.
    """
    function = "attribute"
    subject = _decoder(function, model, tokenizer)
    ids = tokens_of(function, subject, "text", text)
    tokens = token if isinstance(token, (tuple, list)) and len(token) == 2 else [token]
    factors: dict[int, float] = {}
    for each, sign in zip(tokens, (1.0, -1.0), strict=False):
        found = (
            subject.tokenizer.encode(each, add_special_tokens=False).ids
            if isinstance(each, str)
            else [each]
        )
        if len(found) != 1:
            raise ValueError(f"{function}: {each!r} has {len(found)} tokens, expected 1")
        number = integer(function, "token", found[0], 0)
        factors[number] = factors.get(number, 0) + sign
    heads, whole = subject.shares(ids, factors)
    return Attribution(heads=heads, rest=whole - float(heads.sum(dtype=np.float64)))


@dataclass(frozen=True, kw_only=True)
class Activations:
    """NumPy arrays of float32, each (heads, tokens, head size) but for `weights`."""

    q: NDArray[np.float32]
    """After their norm and rotation, like `k`, and without the scale."""
    k: NDArray[np.float32]
    v: NDArray[np.float32]
    out: NDArray[np.float32]
    """Before the projection that joins the heads."""
    weights: NDArray[np.float32]
    """(heads, rows, tokens)"""


def activations(
    model: Any,
    text: str | Mapping[str, Any],
    layer: int,
    *,
    rows: Sequence[int] = (),
    tokenizer: Any = None,
) -> Activations:
    """One layer's self-attention on a text, with the weights of the queries in `rows`.

    -1 is the last row. The model and the text are as in `inspect`.
    """
    function = "activations"
    is_text = not isinstance(text, Mapping)
    subject = subject_of(function, model, tokenizer, is_text)
    number = integer(function, "layer", layer, 0)
    if not isinstance(rows, Iterable):
        refuse_type(function, "rows", rows, "a list of integers")
    found: dict[int, Activations | None] = {}

    def observe(heads: Heads) -> None:
        found[heads.layer] = None
        if heads.layer != number:
            return
        length = heads.q.shape[1]
        chosen = [integer(function, "a row", row, -length, length - 1) % length for row in rows]
        weights = attention_weights(heads.q, heads.k, rows=chosen, **heads.options)
        names = "q", "k", "v", "out", "weights"
        arrays = (
            x if isinstance(x, np.ndarray) else x.float().numpy() for x in (*heads[1:5], weights)
        )
        found[number] = Activations(
            **{name: x.copy() for name, x in zip(names, arrays, strict=True)}
        )

    subject.observe(tokens_of(function, subject, "text", text) if is_text else text, observe)
    if not found:
        raise refuse_other_attention(function)
    if (result := found.get(number)) is None:
        raise ValueError(f"{function}: layer is {number}, expected one of {sorted(found)}")
    return result
