"""Runs of a Transformers decoder whose heads' outputs are changed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from regard._report.subjects import Edit
from regard.transformers._attention import watcher
from regard.transformers._layers import Layers


@contextlib.contextmanager
def watching(model: Module, layers: Layers, watch: Callable[..., Any]) -> Iterator[None]:
    """The model is in evaluation mode meanwhile."""
    modes = [(module, module.training) for module in model.modules()]
    token = watcher.set(watch)
    try:
        model.eval()
        with layers.following():
            yield
    finally:
        watcher.reset(token)
        for module, training in modes:
            module.training = training


def keeps_some_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters


def _copied(output: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, output)


class TransformersRun:
    """Texts are padded on the right."""

    def __init__(self, model: Any, texts: list[list[int]]) -> None:
        self._model = model
        lengths = torch.tensor([len(ids) for ids in texts])
        longest = int(lengths.max())
        self._inputs: dict[str, Any] = {
            "input_ids": torch.tensor([ids + ids[-1:] * (longest - len(ids)) for ids in texts]),
            "attention_mask": (torch.arange(longest) < lengths[:, None]).long(),
            "use_cache": False,
        }
        self._last = lengths - 1
        if keeps_some_logits(model):
            self._inputs["logits_to_keep"], self._last = torch.unique(
                lengths - 1, return_inverse=True
            )
        self.rows = len(texts) * longest
        self.starts = range(0, self.rows, longest)
        self._members: Any = ()
        self._outputs: dict[Module, Any] = {}
        self._usual: NDArray[Any] = np.empty(0)
        self._can_skip: dict[int, bool] = {}

    def logits(self, edit: Edit, start: int | None = None, whole: bool = False) -> NDArray[Any]:
        if start is None:
            self._usual = self._logits(edit, records=True)
            return self._usual.copy()
        if start not in self._can_skip:
            self._can_skip[start] = self._gives_the_same(start)
        return self._logits(edit, start if self._can_skip[start] else 0)

    def _gives_the_same(self, start: int) -> bool:
        """A layer may hand later ones more than its output, such as its keys."""
        try:
            return np.array_equal(self._logits(lambda *_: None, start), self._usual)
        except (AttributeError, LookupError, TypeError):
            return False

    def _logits(self, edit: Edit, start: int = 0, records: bool = False) -> NDArray[Any]:
        layers = Layers(self._model)
        if records:
            layers.on_output = lambda member, output: self._outputs.update(
                {member: _copied(output)}
            )

        def watch(module: Module, _q: Any, _k: Any, _v: Any, out: Tensor, _options: Any) -> None:
            rows = out.flatten(0, 1).to(torch.promote_types(out.dtype, torch.float32))
            edit(layers.number(module), rows.numpy(), slice(None))
            out.copy_(rows.view(out.shape))

        with contextlib.ExitStack() as undo, watching(self._model, layers, watch), torch.no_grad():
            for member in list(self._members)[:start]:
                if "forward" not in vars(member):
                    member.forward = lambda *_, own=self._outputs[member], **__: _copied(own)
                    undo.callback(delattr, member, "forward")
            logits = self._model(**self._inputs).logits
        self._members = layers.members
        result: NDArray[Any] = logits[torch.arange(len(logits)), self._last].float().numpy()
        return result
