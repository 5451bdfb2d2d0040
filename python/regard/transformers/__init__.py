"""Importing this lets Transformers load a model with `attn_implementation="regard"`."""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from regard.transformers._attention import attend
from regard.transformers._cache import Cache
from regard.transformers._masks import configs_that_need_masks, make_mask

__all__ = ["Cache"]


def _check_models_as_they_load() -> None:
    """Transformers accepts a registered name for any model. One that has its own attention code
    would then read our boolean masks as additive ones, and be silently wrong."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == "regard" and not (
            model._can_set_attn_implementation()
            and (model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn)
        ):
            raise ValueError(
                f"{type(model).__name__} has its own attention code, so it cannot use "
                'attn_implementation="regard": leave that argument out'
            )
        if requested_attention == "regard" and not model._supports_sdpa:
            configs_that_need_masks.add(type(model.config))
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked


AttentionInterface.register("regard", attend)
AttentionMaskInterface.register("regard", make_mask)  # Without this, no padding mask would arrive.
_check_models_as_they_load()
