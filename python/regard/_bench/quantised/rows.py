"""What is compared, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Contest:
    name: str
    group: str
    """The model."""
    weights: str
    """The type of llama.cpp's file, or of ONNX Runtime's model."""


CONTESTS = (
    *(
        Contest(f"{model}-{weights.lower()}", model, weights)
        for model in ("smollm2", "llama1b")
        for weights in ("Q8_0", "Q4_0", "Q4_K_M")
    ),
    *(Contest(f"minilm-{weights}", "minilm", weights) for weights in ("int8", "float32")),
    Contest("product-int8", "product", "int8"),
)


@dataclass(frozen=True)
class Row:
    model: str
    weights: str
    """Regard's."""
    measure: str
    unit: str
    own: float
    peers: dict[str, float | str]
    """Each one's figure in the same unit, or why there is none."""
    spread: float | None = None
    """Of Regard's times: how far the median lies above the best."""
    details: dict[str, float] = field(default_factory=dict)


def attempt(make: Callable[[], _Made]) -> _Made | str:
    try:
        return make()
    except Exception as error:  # A peer may fail in any way, and the others are still wanted.
        return f"cannot run: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
