"""`CrossEncoder`."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._model.model import listed_pairs, listed_texts
from regard._model.settings import Settings
from regard.sentence_transformers._base import Base, as_array, as_asked, refuse_others


def _identity(scores: NDArray[Any]) -> Any:
    return scores


def _sigmoid(scores: NDArray[Any]) -> Any:
    return np.exp(-np.logaddexp(0, -scores))


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": _identity,
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
}


def _apply(function: Callable[[Any], Any], scores: NDArray[Any]) -> NDArray[np.float32]:
    of_torch = any(kind.__module__.startswith("torch") for kind in type(function).__mro__)
    of_torch |= (getattr(function, "__module__", None) or "").startswith("torch")
    return as_array(function(as_asked(scores, True, of_torch, False)))


class CrossEncoder(Base):
    """As in sentence-transformers. It also takes `quantize`, as `Model.load` does."""

    _ORGANISATION = "cross-encoder"

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str],
        *,
        prompts: dict[str, str] | None = None,
        default_prompt_name: str | None = None,
        num_labels: int | None = None,
        max_length: int | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model_name_or_path, prompts, default_prompt_name, arguments)
        self.num_labels = self._model._count_labels("CrossEncoder")
        if num_labels not in (None, self.num_labels):
            raise ValueError(
                f"CrossEncoder: num_labels is {num_labels}, expected the model's {self.num_labels}"
            )
        modules = self._model._folder.path / "modules.json"
        if modules.exists() and len(json.loads(modules.read_bytes())) > 1:
            raise ValueError(f"CrossEncoder: {str(modules)!r} has several modules, expected one")
        if max_length is not None:
            self.max_seq_length = max_length
        self.activation_fn = activation_fn or self._saved_activation()

    @property
    def max_length(self) -> int:
        return self.max_seq_length

    @max_length.setter
    def max_length(self, length: int) -> None:
        self.max_seq_length = length

    def _saved_activation(self) -> Callable[[Any], Any]:
        config = Settings.read(self._model._folder.path / "config.json")
        for settings, key in (
            (self._settings().model, "activation_fn"),
            (config.object("sentence_transformers"), "activation_fn"),
            (config, "sbert_ce_default_activation_function"),
        ):
            if path := settings.get(key, str):
                name = path.rpartition(".")[2]
                if not path.startswith("torch.") or name not in _ACTIVATIONS:
                    settings.refuse(key, "PyTorch's Identity, Sigmoid or Tanh")
                return _ACTIVATIONS[name]
        return _sigmoid if self.num_labels == 1 else _identity

    def predict(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        **arguments: Any,
    ) -> Any:
        """A score for each pair of texts, or a row of them if the model has several labels."""
        inputs = arguments.pop("sentences", None) if inputs is None else inputs  # Its earlier name.
        refuse_others("predict", arguments)
        pairs = listed_pairs("predict", inputs)
        single = [len(each) for each in pairs] == [1, 1]
        pairs = [pairs[0] + pairs[1]] if single else pairs
        if any(len(each) != 2 for each in pairs):
            raise ValueError("predict: inputs has a text alone, expected pairs of texts")
        start = self._prompt("predict", prompt, prompt_name)
        prompted = [(start + first, second) for first, second in pairs]
        logits = self._model._classify_all("predict", prompted, self._length("predict"))
        scores = _apply(activation_fn or self.activation_fn, logits)
        if self.num_labels == 1:
            scores = scores[:, 0]
        elif apply_softmax:
            scores = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
        return as_asked(scores, convert_to_numpy, convert_to_tensor, single)

    def rank(
        self,
        query: str,
        documents: Any,
        top_k: int | None = None,
        return_documents: bool = False,
        *more: Any,
        **arguments: Any,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, the best first. The rest is as in `predict`."""
        self._model._count_labels("rank", only_one=True)
        texts = listed_texts("rank", "documents", documents)
        scores = as_array(self.predict([(query, each) for each in texts], *more, **arguments))
        return [
            {"corpus_id": at, "score": float(scores[at])}
            | ({"text": texts[at]} if return_documents else {})
            for at in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]
