"""Importing this lets Transformers load a model with `attn_implementation="regard"`."""

import functools
import inspect
import re
import sys
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from regard.transformers._attention import attend, tolerance
from regard.transformers._cache import Cache
from regard.transformers._delta_rule import adopt_linear_attention
from regard.transformers._latent import adopt_latent_attention
from regard.transformers._masks import configs_that_need_masks, make_mask
from regard.transformers._weights import follow_output_attentions

__all__ = ["Cache", "tolerance"]


# Models that were pickled with an earlier release have a hook of this name.
def _refuse_to_output_attentions(*_: Any) -> None:
    pass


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
    follow_output_attentions(model)
    _adopt_layers(model, model.config)


def _adopt_layers(module: Any, config: Any) -> None:
    """Each follows the back end of the nearest model around it."""
    for layer in module.children():
        adopt_linear_attention(layer, config)
        adopt_latent_attention(layer)
        _adopt_layers(layer, layer.config if isinstance(layer, PreTrainedModel) else config)


def _prepare_models_as_they_load() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == "regard":
            _prepare(model)
        return choose(model, requested_attention, *args, **kwargs)

    @functools.wraps(finish)
    def finished(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation == "regard":  # It had no layers when it chose.
            _adopt_layers(model, model.config)
        return finish(model, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked
    PreTrainedModel.post_init = finished


AttentionInterface.register("regard", attend)
AttentionMaskInterface.register("regard", make_mask)  # Without this, no padding mask would arrive.
_prepare_models_as_they_load()
