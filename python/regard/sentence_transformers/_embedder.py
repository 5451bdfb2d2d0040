"""`SentenceTransformer`."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._kinds import is_tensor
from regard._model.model import listed_texts
from regard._scalars import integer
from regard.sentence_transformers._base import Base, as_array, as_asked, refuse_others

_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


def _unit(rows: NDArray[Any]) -> NDArray[Any]:
    unit: NDArray[Any] = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
    return unit


class SentenceTransformer(Base):
    """As in sentence-transformers. It also takes `quantize`, as `Model.load` does."""

    _ORGANISATION = "sentence-transformers"

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str],
        *,
        prompts: dict[str, str] | None = None,
        default_prompt_name: str | None = None,
        similarity_fn_name: str | None = None,
        truncate_dim: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model_name_or_path, prompts, default_prompt_name, arguments)
        self.prompts = {"query": "", "document": ""} | self.prompts
        settings = self._settings()
        self.truncate_dim = (
            settings.model.get("truncate_dim", int) if truncate_dim is None else truncate_dim
        )
        saved = settings.model.get("similarity_fn_name", str, default="cosine")
        self.similarity_fn_name: str = (
            getattr(similarity_fn_name, "value", similarity_fn_name) or saved
        )
        self._lengths = {
            task: settings.module.get(f"{task}_length", int) for task in ("query", "document")
        }

    def _width(self, truncate_dim: int | None) -> int:
        whole = self._model._model.info().whole_embedding_width
        given = self.truncate_dim if truncate_dim is None else truncate_dim
        return whole if given is None else min(whole, integer("encode", "truncate_dim", given, 1))

    def get_embedding_dimension(self) -> int:
        return self._width(None)

    get_sentence_embedding_dimension = get_embedding_dimension

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        *,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        task: str | None = None,
        **arguments: Any,
    ) -> Any:
        """One row for each text, or one vector for a single string."""
        inputs = arguments.pop("sentences", None) if inputs is None else inputs  # Its earlier name.
        refuse_others("encode", arguments)
        single = isinstance(inputs, str)
        rows = self._model._embed_all(
            listed_texts("encode", "inputs", [inputs] if single else inputs),
            self._prompt("encode", prompt, prompt_name),
            self._width(truncate_dim),
            self._lengths.get(task or "") or self._length("encode"),
        )
        rows = _unit(rows) if normalize_embeddings else rows
        return as_asked(rows, convert_to_numpy, convert_to_tensor, single)

    def _encode_as(
        self,
        task: str,
        names: list[str],
        inputs: Any,
        name: str | None,
        *more: Any,
        **arguments: Any,
    ) -> Any:
        name = name or next((each for each in names if each in self.prompts), None)
        return self.encode(inputs, name, *more, task=task, **arguments)

    def encode_query(
        self, inputs: Any = None, prompt_name: str | None = None, *more: Any, **arguments: Any
    ) -> Any:
        """`encode` with the prompt for queries."""
        return self._encode_as("query", ["query"], inputs, prompt_name, *more, **arguments)

    def encode_document(
        self, inputs: Any = None, prompt_name: str | None = None, *more: Any, **arguments: Any
    ) -> Any:
        """`encode` with the prompt for documents."""
        names = ["document", "passage", "corpus"]
        return self._encode_as("document", names, inputs, prompt_name, *more, **arguments)

    def _compare(self, first: Any, second: Any, pairwise: bool) -> Any:
        name = self.similarity_fn_name
        if name not in _SIMILARITIES:
            raise ValueError(f"similarity_fn_name is {name!r}, expected one of {_SIMILARITIES}")
        a, b = (np.atleast_2d(as_array(each)) for each in (first, second))
        if name == "cosine":
            a, b = _unit(a), _unit(b)
        order = 2 if name == "euclidean" else 1
        if name in ("cosine", "dot"):
            scores = (a * b).sum(-1) if pairwise else a @ b.T
        elif pairwise:
            scores = -np.linalg.norm(a - b, order, -1)
        else:
            scores = -np.array([np.linalg.norm(row - b, order, -1) for row in a], np.float32)
        return as_asked(scores, True, is_tensor(first) or is_tensor(second), False)

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each of the first with each of the second. Only tensors give a tensor."""
        return self._compare(embeddings1, embeddings2, False)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        return self._compare(embeddings1, embeddings2, True)
