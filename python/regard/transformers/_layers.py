"""Which layer of a Transformers model a call of attention belongs to."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module, ModuleList

_CROSS_ATTENTION = re.compile(r"cross_?att|EncDecAttention|encoder_attn", re.IGNORECASE)


class Layers:
    """A layer is a member of the outermost list of modules that is running. In a hybrid model not
    all have attention, and one attention module may serve several."""

    def __init__(self, model: Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._lists: dict[str | None, Any] = {path: module for module, path in self._paths.items()}
        self.members: Any = ()
        """The list that the layers are in, once one has attended."""
        self._running: list[tuple[str, int]] = []
        self._stack: str | None = None
        self._called: dict[Module, int] = {}  # Within this run of a layer.
        self._last = -1
        self.on_output: Callable[[Module, Any], None] | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for members, path in self._paths.items():
                for index, member in enumerate(members if isinstance(members, ModuleList) else ()):
                    if member is not None:
                        enter = functools.partial(self._enter, path, index)
                        hooks.enter_context(member.register_forward_pre_hook(enter))
                        hooks.enter_context(member.register_forward_hook(self._leave))
            yield

    def _enter(self, path: str, index: int, *_: Any) -> None:
        if not self._running:
            self._called.clear()
        self._running.append((path, index))

    def _leave(self, member: Module, _arguments: Any, output: Any) -> None:
        self._running.pop()
        if self.on_output is not None and not self._running:
            self.on_output(member, output)

    @property
    def inside(self) -> bool:
        return bool(self._running)

    def is_cross_attention(self, module: Module) -> bool:
        """Its keys are of another text, which may happen to be as long."""
        named = _CROSS_ATTENTION.search(f"{self._paths.get(module, '')} {type(module).__name__}")
        return bool(named or getattr(module, "is_cross_attention", False))

    def number(self, module: Module) -> int:
        if self._running and module in self._called:
            return self._called[module]
        stack, index = self._running[0] if self._running else (self._stack, 0)
        if self._stack not in (None, stack):
            raise ValueError(
                f"inspect: the model has attention in both {self._stack} and {stack}, expected "
                "one stack of layers: give the part of the model that has one, with its own inputs"
            )
        self._stack = stack
        self.members = self._lists.get(stack, ())
        # A layer that runs again, or that has several attention modules, is counted on.
        self._last = self._called[module] = max(index, self._last + 1)
        return self._last
