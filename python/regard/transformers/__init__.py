"""Importing this lets Transformers load a model with `attn_implementation="regard"`."""

import functools
import inspect
import re
import sys
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from regard.transformers._attention import attend, tolerance
from regard.transformers._cache import Cache
from regard.transformers._masks import configs_that_need_masks, make_mask

__all__ = ["Cache", "tolerance"]


def _refuse_to_output_attentions(model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    """Some models keep this argument from their layers, and would return no weights in silence."""
    wanted = kwargs.get("output_attentions")
    if (
        model.config.output_attentions if wanted is None else wanted
    ) and model.config._attn_implementation == "regard":
        raise ValueError(
            '"regard" never forms the attention weights: for output_attentions=True, '
            'load the model with attn_implementation="eager", or use regard.inspect'
        )


@functools.cache
def _branches_on_sdpa(module: str) -> bool:
    """Such code may mend for "sdpa" alone what leaving a mask out would break."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (OSError, TypeError, KeyError):
        return False
    return (
        re.search(r"""_attn_implementation\s*(==|!=|(not )?in )[^\n]*["']sdpa["']""", source)
        is not None
    )


def _prepare(model: Any) -> None:
    """Transformers accepts a registered name for any model. One that has its own attention code
    would then read our boolean masks as additive ones, and be silently wrong."""
    if not model._can_set_attn_implementation() or not (
        model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    ):
        raise ValueError(
            f"{type(model).__name__} has its own attention code, so it cannot use "
            'attn_implementation="regard": leave that argument out'
        )
    if not model._supports_sdpa or _branches_on_sdpa(type(model).__module__):
        configs_that_need_masks.add(type(model.config))
    if _refuse_to_output_attentions not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_refuse_to_output_attentions, with_kwargs=True)


def _prepare_models_as_they_load() -> None:
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == "regard":
            _prepare(model)
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked


AttentionInterface.register("regard", attend)
AttentionMaskInterface.register("regard", make_mask)  # Without this, no padding mask would arrive.
_prepare_models_as_they_load()
