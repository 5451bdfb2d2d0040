"""Linear and latent attention beside Transformers' own code: newer_forms.py [delta] [latent]"""

import inspect
import sys

import torch
import transformers
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import regard
import regard.transformers
from regard._bench.timing import race


def report(name, calls, seconds=6):
    """The first of `calls` is the peer."""
    peer, *others = calls
    for each in others:
        torch.testing.assert_close(calls[each](), calls[peer](), rtol=1e-3, atol=1e-3)
    times = {key: timing.seconds for key, timing in race(calls, seconds).items()}
    shown = (f"{key} {time * 1e3:.3f} ms, {times[peer] / time:.1f}×" for key, time in times.items())
    print(name, *shown, sep=" | ", flush=True)


def delta():
    for name, length, own in (
        ("forward", 4096, qwen.torch_chunk_gated_delta_rule),
        ("training", 4096, qwen.torch_chunk_gated_delta_rule),
        ("a step", 1, qwen.torch_recurrent_gated_delta_rule),
    ):
        inputs = [torch.randn(1, length, 16, 128) for _ in range(3)]
        inputs += [-torch.rand(1, length, 16) / 4, torch.rand(1, length, 16)]
        state = torch.randn(1, 16, 128, 128) if length == 1 else None

        def theirs(*x, own=own, state=state):
            return inspect.unwrap(own)(
                *x, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
            )

        def ours(*x, state=state):
            return regard.gated_delta_rule(*x, initial_state=state, normalize=True)

        def run(rule, inputs=inputs, trains=name == "training"):
            results = rule(*(x.requires_grad_(trains) for x in inputs))
            return torch.autograd.grad(results[0], inputs, inputs[2]) if trains else results

        report(name, {"Transformers": lambda: run(theirs), "Regard": lambda: run(ours)})


@torch.no_grad()
def latent(context=8192):
    """One layer's attention with its projections, at the widths of DeepSeek-V3."""
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 1}
    x, rows = torch.randn(1, 1, 7168), [torch.randn(1, 1, context, size) for size in (512, 64)]

    def stepper(implementation, kind):
        torch.manual_seed(0)
        config = transformers.DeepseekV3Config(**sizes, intermediate_size=8, vocab_size=8)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        cache, angles = kind(config=config), model.rotary_emb(x, torch.tensor([[context]]))
        cache.update(*rows, 0)

        def step():
            out, _ = model.layers[0].self_attn(x, angles, None, cache=cache)
            cache.crop(-1)
            return out

        return step

    calls = {
        "Transformers": stepper("sdpa", transformers.DynamicCache),
        "Regard": stepper("regard", transformers.DynamicCache),
        "with its Cache": stepper("regard", regard.transformers.Cache),
    }
    report("a latent step", calls)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["delta", "latent"]:
        globals()[name]()
