"""Each head's direct share of a Transformers decoder's logits.

No architecture is known by name. Hooks cut every path but the direct one, and make the norms on
that path linear. A head's share is then its output times the logit's gradient by that output.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Linear, Module
from transformers.pytorch_utils import Conv1D

from regard._report.subjects import refuse_other_attention
from regard.transformers._layers import Layers
from regard.transformers._runs import keeps_some_logits, watching


def _at_fixed_scale(norm: Module, x: Tensor, y: Tensor) -> Tensor:
    """`y`, with the gradient that it would have if the norm's scale were a constant. Its kind
    and weights are found by trying it."""
    with torch.no_grad():
        signs = 1 - 2 * (torch.arange(x.shape[-1]) % 2).to(x.dtype)
        bias, flat, probed = norm.forward(torch.stack([0 * signs, signs.abs(), signs])[None])[
            0
        ].float()
        centres = (flat - bias).abs().max() < 0.01 * (probed - bias).abs().max()

    def centred(values: Tensor) -> Tensor:
        wide = values.float()
        return wide - wide.mean(-1, keepdim=True) if centres else wide

    linear = centred(x) * (probed - bias) / centred(signs)
    fixed = linear.detach()
    scale = ((y.detach() - bias) * fixed).sum(-1, True) / fixed.square().sum(-1, True).clamp(
        min=1e-30
    )
    result: Tensor = y.detach() + ((linear - fixed) * scale).to(y.dtype)
    return result


class _DirectPath:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._attending: tuple[Module, Tensor] | None = None
        self._result: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}
        """Each layer's heads' outputs, as leaves."""

    def watch(
        self, module: Module, _q: Any, _k: Any, _v: Any, out: Tensor, _options: Any
    ) -> Tensor:
        layer = self._layers.number(module)
        if layer in self.outputs:
            raise ValueError(f"attribute: layer {layer} attends twice, expected once")
        self.outputs[layer] = out.detach().requires_grad_()
        self._attending = module, self.outputs[layer]
        return self.outputs[layer].clone()

    def _is_of_heads(self, x: Tensor) -> bool:
        """Whether the attention module that is running has made it from its heads' outputs."""
        if self._attending is None or not x.requires_grad:
            return False
        found = torch.autograd.grad(
            x.sum(), self._attending[1], retain_graph=True, allow_unused=True
        )
        return found[0] is not None

    def before_linear(self, _module: Module, arguments: Any) -> Any:
        cuts = self._layers.inside and not self._is_of_heads(arguments[0])
        return (arguments[0].detach(), *arguments[1:]) if cuts else None

    def after(self, module: Module, arguments: Any, output: Any) -> Any:
        if self._attending is not None and module is self._attending[0]:
            self._attending, self._result = None, output[0] if isinstance(output, tuple) else output
        if "Norm" not in type(module).__name__ or not isinstance(output, Tensor):
            return None
        x = arguments[0]
        is_result = self._result is not None and x.data_ptr() == self._result.data_ptr()
        if is_result or not self._layers.inside or self._is_of_heads(x):
            return _at_fixed_scale(module, x, output)
        return output.detach()


def direct_shares(
    model: Any, ids: list[int], factors: dict[int, float]
) -> tuple[NDArray[Any], float]:
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError(
            "attribute: the model was loaded under inference_mode, expected outside it"
        )
    layers = Layers(model)
    path = _DirectPath(layers)
    last = {"logits_to_keep": 1} if keeps_some_logits(model) else {}
    with contextlib.ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for module in model.modules():
            if isinstance(module, (Linear, Conv1D)):
                hooks.enter_context(module.register_forward_pre_hook(path.before_linear))
            hooks.enter_context(module.register_forward_hook(path.after))
        hooks.enter_context(watching(model, layers, path.watch))
        logits = model(input_ids=torch.tensor([ids]), use_cache=False, **last).logits[0, -1]
        if max(factors) >= len(logits):
            raise ValueError(
                f"attribute: the token is {max(factors)}, expected 0 to {len(logits) - 1}"
            )
        if not path.outputs:
            raise refuse_other_attention("attribute")
        whole = logits[list(factors)].float() @ torch.tensor(list(factors.values()))
        outputs = list(path.outputs.values())
        slopes: Any = (
            torch.autograd.grad(whole, outputs, allow_unused=True)
            if whole.requires_grad
            else [None]
        )
    if any(slope is None for slope in slopes):
        raise ValueError("attribute: the model's logits are not linear in its heads' outputs")
    shares = np.zeros((max(path.outputs) + 1, max(x.shape[2] for x in outputs)), np.float32)
    for (layer, out), slope in zip(path.outputs.items(), slopes, strict=True):
        shares[layer, : out.shape[2]] = (out.detach().float() * slope)[0, -1].sum(-1).numpy()
    return shares, whole.item()
