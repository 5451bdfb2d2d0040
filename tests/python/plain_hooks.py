"""Patching and attribution as they are usually written. bench/causes.py times them too."""

import contextlib

import torch


def _projections(stock):
    names = ("attn.c_proj", "o_proj")
    return [module for name, module in stock.named_modules() if name.endswith(names)]


@torch.no_grad()
def logits_by_hooks(stock, ids, edit=lambda layer, out: None):
    """`edit` changes each layer's heads' outputs (B, L, H, D) in place."""
    heads = stock.config.num_attention_heads
    with contextlib.ExitStack() as hooks:
        for layer, module in enumerate(_projections(stock)):

            def hook(_module, inputs, layer=layer):
                edit(layer, inputs[0].unflatten(-1, (heads, -1)))

            hooks.enter_context(module.register_forward_pre_hook(hook))
        return stock(ids, logits_to_keep=1, use_cache=False).logits[:, -1]


def head_outputs(stock, ids):
    outputs = []
    logits_by_hooks(stock, ids, lambda _layer, out: outputs.append(out.clone()))
    return outputs


def patch_by_hooks(stock, clean, corrupted, metric, positions=None):
    outputs, at = head_outputs(stock, clean), positions or slice(None)

    def patched(layer, head):
        def edit(number, out):
            if number == layer:
                out[:, at, head] = outputs[layer][:, at, head]

        return metric(logits_by_hooks(stock, corrupted, edit)).item()

    return [
        [patched(layer, head) for head in range(out.shape[2])] for layer, out in enumerate(outputs)
    ]


@torch.no_grad()
def attribute_by_hooks(stock, ids, token):
    """For GPT-2, Llama and Gemma 3."""
    body, gemma = stock.base_model, stock.config.model_type.startswith("gemma")
    final = body.ln_f if hasattr(body, "ln_f") else body.norm
    norms = [layer.post_attention_layernorm for layer in body.layers] if gemma else []
    seen = {}
    with contextlib.ExitStack() as hooks:
        for norm in (final, *norms):
            hooks.enter_context(
                norm.register_forward_pre_hook(lambda module, x: seen.update({module: x[0][0, -1]}))
            )
        outputs = head_outputs(stock, ids)

    def through(norm, parts):
        centres = isinstance(norm, torch.nn.LayerNorm)
        x, parts = (y - y.mean(-1, keepdim=True) * centres for y in (seen[norm], parts))
        epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
        return parts * (norm.weight + gemma) / (x.square().mean() + epsilon).sqrt()

    shares = []
    for layer, (projection, out) in enumerate(zip(_projections(stock), outputs, strict=True)):
        alone = torch.block_diag(*out[0, -1])
        parts = projection(alone) - projection(0 * alone)
        parts = through(norms[layer], parts) if gemma else parts
        shares.append(through(final, parts) @ stock.lm_head.weight[token])
    return torch.stack(shares).numpy()
