"""The two kinds of model that can be inspected, in one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Heads(NamedTuple):
    """One layer's attention over one input. Each array is (heads, tokens, head size)."""

    layer: int
    q: Any
    k: Any
    v: Any
    out: Any
    options: dict[str, Any]


Observer = Callable[[Heads], None]
Edit = Callable[[int, NDArray[Any], Any], None]
"""Gets a layer's number, its heads' outputs (rows, H, Dv) to change in place, and an index that
picks those rows among all of the run's."""

NO_HEAD = (-1, 0)


class Run(Protocol):
    """Some texts, to be read by a decoder again and again."""

    rows: int

    @property
    def starts(self) -> Sequence[int]:
        """The row of each text's first token."""

    def logits(self, edit: Edit, start: int | None = None, whole: bool = False) -> NDArray[Any]:
        """(texts, vocabulary), after each text.

        With `start`, the layers before that one may give what they gave in the last run without.
        Unless `whole`, `edit` may get only the rows that matter to the logits.
        """


class Subject(Protocol):
    name: str
    window: int
    generates: bool
    tokenizer: Any
    """A `tokenizers.Tokenizer` that neither pads nor cuts."""
    patch_size: int | None
    """In pixels, if its tokens are squares of an image."""

    def observe(self, ids: Any, observer: Observer) -> None: ...

    def observe_target(self, ids: Any, target: str, observer: Observer) -> list[str]:
        """Shows the cross-attention as the decoder predicts `target`, and gives its tokens."""

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        """The loss if it generates, and otherwise the embedding, without one (layer, head)."""

    def run(self, texts: list[list[int]]) -> Run: ...

    def shares(self, ids: list[int], factors: dict[int, float]) -> tuple[NDArray[Any], float]:
        """Each head's direct share of a weighted sum of the last logits, and that sum."""


def refuse_other_attention(function: str) -> ValueError:
    return ValueError(
        f'{function}: no attention ran on Regard: load the model with attn_implementation="regard"'
    )
