"""`output_attentions=True`. Hooks follow it, as some models keep it from their layers."""

import threading
from typing import Any


class _Asking(threading.local):
    models = 0
    """How many of the models that are running in this thread want the weights."""


_asking = _Asking()


def wants_weights(options: dict[str, Any]) -> bool:
    return bool(options.get("output_attentions") or _asking.models)


def _asks(model: Any, options: dict[str, Any]) -> bool:
    wanted = options.get("output_attentions")
    return bool(model.config.output_attentions if wanted is None else wanted)


def enter(model: Any, _arguments: Any, options: dict[str, Any]) -> None:
    if _asks(model, options):
        _asking.models += 1


def _leave(model: Any, _arguments: Any, options: dict[str, Any], _output: Any = None) -> None:
    if _asks(model, options):
        _asking.models = max(_asking.models - 1, 0)


def follow_output_attentions(model: Any) -> None:
    if enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(enter, with_kwargs=True)
        model.register_forward_hook(_leave, with_kwargs=True, always_call=True)
