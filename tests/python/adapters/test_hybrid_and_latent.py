"""Tiny random models with linear or latent attention on the back end, against eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from regard.transformers import Cache
from regard.transformers._latent import Latent

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
HYBRID = SIZES | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = SIZES | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "first_k_dense_replace": 2,
}
CONFIGS = {
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**HYBRID, mlp_only_layers=[0, 1, 2, 3]),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**HYBRID),
    "deepseek-v2": lambda: transformers.DeepseekV2Config(**LATENT),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(**LATENT),
}
IDS = torch.arange(2 * 75).reshape(2, 75) * 7 % 47 + 2
PADDING = (torch.arange(75) >= torch.tensor([[0], [9]])).long()


def tiny(name, implementation):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        CONFIGS[name](), attn_implementation=implementation
    ).eval()


def generated(model, **options):
    result = model.generate(
        IDS,
        attention_mask=PADDING,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, result.logits


@pytest.fixture
def expansions(monkeypatch):
    lengths, expand = [], Latent.expand

    def counted(latent):
        if latent.expanded is None:
            lengths.append(latent.rows.shape[2])
        return expand(latent)

    monkeypatch.setattr(Latent, "expand", counted)
    return lengths


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_greedy_tokens_match_and_every_layer_runs_on_regard(name, calls):
    ours, eager = tiny(name, "regard"), tiny(name, "eager")
    expected = generated(eager)
    assert calls() == {}
    torch.testing.assert_close(generated(ours), expected, rtol=0, atol=1e-3)
    assert calls() == {"regard": 8 * ours.config.num_hidden_layers}


@pytest.mark.parametrize("name", ["qwen3-next", "deepseek-v3"])
def test_gradients_match_also_with_checkpointing(name, calls):
    def gradients(model):
        model.train().activation_checkpointing_enable()
        model(IDS, labels=IDS, use_cache=False).loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    ours = tiny(name, "regard")
    torch.testing.assert_close(
        gradients(ours), gradients(tiny(name, "eager")), rtol=1e-3, atol=1e-3
    )
    assert calls() == {"regard": 2 * ours.config.num_hidden_layers}


@torch.no_grad()
def test_packed_sequences_of_a_hybrid_model_are_refused_as_in_transformers():
    offsets = torch.tensor([0, 8, 75])
    with pytest.raises(Exception, match="packed sequences apart"):
        tiny("qwen3-next", "regard")(
            IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False
        )


@torch.no_grad()
def test_a_hybrid_model_follows_a_change_of_back_end(calls):
    model = tiny("qwen3-next", "eager")
    model.set_attn_implementation("regard")
    copied = copy.deepcopy(model)
    model.set_attn_implementation("sdpa")
    expected = model(IDS).logits
    assert calls() == {}
    torch.testing.assert_close(copied(IDS).logits, expected, rtol=0, atol=1e-3)
    assert calls() == {"regard": 4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3"])
def test_only_the_prompt_expands_the_latent_rows(name, dtype, expansions):
    model = tiny(name, "regard").to(dtype)
    _, logits = generated(model, cache=Cache(model.config))
    assert expansions == [75, 75]
    _, expected = generated(tiny(name, "eager").to(dtype))
    torch.testing.assert_close(
        logits[1], expected[1], rtol=0, atol=1e-3 if dtype.itemsize > 2 else 0.2
    )


def test_a_projection_that_does_more_than_multiply_is_still_called(expansions):
    def doubled(model):
        for layer in model.model.layers:
            layer.self_attn.kv_b_proj.register_forward_hook(lambda _module, _inputs, out: 2 * out)
        return generated(model)

    ours, eager = (doubled(tiny("deepseek-v3", each)) for each in ("regard", "eager"))
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-3)
    assert expansions == []


def test_a_layer_that_expands_in_another_way_is_left_alone(expansions):
    def changed(implementation):
        model = tiny("deepseek-v3", "eager")

        class Scaled(type(model.model.layers[0].self_attn)):
            def expand_kv(self, rows, rotary):
                return super().expand_kv.__wrapped__(self, rows * 2, rotary)

        for layer in model.model.layers:
            layer.self_attn.__class__ = Scaled
        model.set_attn_implementation(implementation)
        return generated(model)

    tiny("deepseek-v3", "regard")
    torch.testing.assert_close(changed("regard"), changed("eager"), rtol=0, atol=1e-3)
    assert expansions == []
