"""Tiny random models on the "regard" back end, against eager attention."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoModelForCausalLM, masking_utils

from regard.transformers import Cache
from regard.transformers._attention import attend
from regard.transformers._masks import CompactMask, make_mask
from regard.transformers._weights import wants_weights

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "mistral": lambda: transformers.MistralConfig(**DECODER, sliding_window=4),
    "qwen": lambda: transformers.Qwen2Config(
        **DECODER, use_sliding_window=True, sliding_window=5, max_window_layers=1
    ),
    "gemma2": lambda: transformers.Gemma2Config(
        **DECODER, sliding_window=4, attn_logit_softcapping=0.2
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **DECODER, sliding_window=4, num_local_experts=2, num_experts_per_tok=1
    ),
}
TINY = DECODERS | {
    "modernbert": lambda: transformers.ModernBertConfig(
        **SIZES, local_attention=6, cls_token_id=1, sep_token_id=2
    ),
    "t5": lambda: transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, dropout_rate=0.0
    ),
}
IDS = torch.arange(5, 45).reshape(2, 20)
PADDING = {
    "none": torch.ones(2, 20, dtype=torch.int64),
    "right": (torch.arange(20) < torch.tensor([[20], [13]])).long(),
    "left": (torch.arange(20) >= torch.tensor([[0], [7]])).long(),
}


def tiny(name, implementation, auto=AutoModel):
    torch.manual_seed(0)
    return auto.from_config(TINY[name](), attn_implementation=implementation).eval()


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.delattr(CompactMask, "dense")


def with_gradients(model, real, **inputs):
    out = model.train()(**inputs)[0][real]
    (out * torch.linspace(-1, 1, 32)).sum().backward()
    return {"out": out} | {name: value.grad for name, value in model.named_parameters()}


def assert_trains_as_eager(name, real, **inputs):
    actual, expected = (
        with_gradients(tiny(name, each), real, **inputs) for each in ("regard", "eager")
    )
    torch.testing.assert_close(actual["out"], expected["out"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", TINY)
def test_outputs_and_gradients_match_eager_attention(name, padding, calls):
    inputs, real = {"input_ids": IDS, "attention_mask": PADDING[padding]}, PADDING[padding].bool()
    if name == "t5":
        inputs, real = inputs | {"decoder_input_ids": IDS[:, :7]}, ...
    assert_trains_as_eager(name, real, **inputs)
    assert set(calls()) == {"regard"}


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_batches(name):
    positions = torch.tensor([[*range(9), *range(11)], [0, *range(19)]])
    assert_trains_as_eager(name, ..., input_ids=IDS, position_ids=positions, use_cache=False)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_flattened_batch_keeps_its_sequences_apart_by_its_offsets(name):
    model = tiny(name, "regard")
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": ids.tolist()} for ids in IDS])
    torch.testing.assert_close(
        model(**batch)[0].view(2, 20, -1), model(IDS)[0], rtol=1e-4, atol=1e-4
    )


@torch.no_grad()
def test_offsets_that_cannot_be_honoured_are_an_error():
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 4, 20]))
    with pytest.raises(ValueError, match="cannot combine cu_seq_lens_q with padding"):
        tiny("llama", "regard")(IDS[1:], attention_mask=PADDING["right"][1:], **offsets)
    with pytest.raises(ValueError, match="end at 20 for a batch of 2 × 20 tokens"):
        tiny("llama", "regard")(IDS, **offsets)


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    inputs = {"input_ids": IDS, "attention_mask": PADDING["left"], "use_cache": False}
    model = tiny("mistral", "regard")
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(
        *(with_gradients(each, ..., **inputs) for each in (model, tiny("mistral", "regard")))
    )


SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3},
    "static cache": {"cache_implementation": "static"},
    "chunked prefill": {"prefill_chunk_size": 6},
}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", DECODERS)
def test_generation_gives_the_same_tokens(name, search, calls):
    def generate(implementation, own_cache):
        model = tiny(name, implementation, AutoModelForCausalLM)
        options = SEARCHES[search] | ({"cache": Cache(model.config)} if own_cache else {})
        return model.generate(IDS, attention_mask=PADDING["left"], max_new_tokens=6, **options)

    expected = generate("eager", False)
    assert torch.equal(generate("regard", False), expected)
    assert search == "static cache" or torch.equal(generate("regard", True), expected)
    assert set(calls()) == {"regard"}


def test_the_cache_appends_in_place_and_follows_every_change():
    ours, stock = Cache(), transformers.DynamicCache()

    def append(count, batch=2):
        k, v = torch.randn(2, batch, 3, count, 4)
        results = ours.update(k, v, 0)
        torch.testing.assert_close(results, stock.update(k, v, 0), rtol=0, atol=0)
        return results[0].data_ptr()

    with torch.inference_mode():
        append(1)
    with torch.no_grad():
        assert len({append(1) for _ in range(200)}) <= 4
        address = append(1)
        for cache in (ours, stock):
            cache.crop(-5)
        assert append(2) == address
        for change, batch in (
            (lambda cache: cache.reorder_cache(torch.tensor([1, 1])), 2),
            (lambda cache: cache.batch_repeat_interleave(2), 4),
            (lambda cache: cache.batch_select_indices(torch.tensor([2])), 1),
            (lambda cache: cache.reset(), 2),
        ):
            change(ours)
            change(stock)
            append(3, batch)
        with pytest.raises(ValueError, match="expected one that continues"):
            ours.update(*torch.zeros(2, 1, 3, 1, 4), 0)
    append(1)  # With gradients on.


def packed(inner):
    ids = torch.tensor([[0] * 4 + [1] * 5, [0] + [1] * 8])
    return masking_utils.and_masks(inner, masking_utils.packed_sequence_mask_function(ids))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (masking_utils.causal_mask_function, (5, 12, 4, 0)),
        (masking_utils.bidirectional_mask_function, (5, 9, 0, 0)),
        (masking_utils.sliding_window_causal_mask_function(4), (5, 6, 4, 3)),
        (masking_utils.sliding_window_bidirectional_mask_function(2), (9, 9, 0, 0)),
        (packed(masking_utils.sliding_window_causal_mask_function(3)), None),
    ],
)
def test_a_model_that_computes_with_its_mask_gets_transformers_own(function, sizes):
    arguments = dict(
        zip(("q_length", "kv_length", "q_offset", "kv_offset"), sizes or (9, 9, 0, 0), strict=True)
    )
    arguments |= {"batch_size": 2, "mask_function": function, "allow_is_causal_skip": False}
    arguments["attention_mask"] = PADDING["left"][:, 3:12].bool() if sizes else None
    mask = make_mask(**arguments)
    assert isinstance(mask, CompactMask)
    assert torch.equal(~mask, ~masking_utils.sdpa_mask(**arguments))
    assert copy.deepcopy(mask).tolist() == mask.tolist() == mask.numpy().tolist()
    mask[:, :, 0] = False
    assert not mask.is_compact
    assert not mask[:, :, 0].any()


def test_other_masks_pass_as_they_are():
    function = masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k < 2)
    mask = make_mask(
        batch_size=1, q_length=3, kv_length=3, mask_function=function, allow_is_causal_skip=False
    )
    assert type(mask) is torch.Tensor
    additive = torch.randn(2, 1, 20, 20, generator=torch.Generator().manual_seed(0))
    assert_trains_as_eager("llama", ..., input_ids=IDS, attention_mask=additive)


@torch.no_grad()
def test_a_long_padded_batch_allocates_nothing_quadratic():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes = [
                x.untyped_storage().nbytes() for x in tree_leaves(result) if type(x) is torch.Tensor
            ]
            self.bytes = max([self.bytes, *sizes])
            return result

    length = 16384
    config = transformers.LlamaConfig(
        **DECODER | {"num_hidden_layers": 1}, max_position_embeddings=length
    )
    model = AutoModel.from_config(config, attn_implementation="regard")
    kept = torch.arange(length) >= torch.tensor([[0], [100]])
    with Largest() as largest:
        out = model(torch.ones(2, length, dtype=torch.int64), attention_mask=kept)[0]
    assert out.isfinite().all()
    assert out.nbytes <= largest.bytes <= 2 * out.nbytes < length**2 // 16


@torch.no_grad()
@pytest.mark.slow
def test_a_compiled_model_generates_with_a_static_cache(calls):
    options = {
        "attention_mask": PADDING["left"],
        "max_new_tokens": 2,
        "cache_implementation": "static",
    }
    model = tiny("llama", "regard", AutoModelForCausalLM)
    expected = model.generate(IDS, **options)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(model.generate(IDS, **options), expected)
    assert calls() == {"regard": 8}


@torch.no_grad()
def test_a_decoder_that_does_not_say_it_is_causal():
    def decode(implementation):
        torch.manual_seed(0)
        config = transformers.PegasusXConfig(
            vocab_size=50, d_model=32, encoder_layers=1, decoder_layers=1, init_std=0.3
        )
        return (
            AutoModel.from_config(config, attn_implementation=implementation).eval().decoder(IDS)[0]
        )

    torch.testing.assert_close(decode("regard"), decode("eager"), rtol=1e-3, atol=1e-3)


def test_a_model_with_its_own_attention_code_is_refused():
    with pytest.raises(ValueError, match="BloomModel has its own attention code"):
        AutoModel.from_config(
            transformers.BloomConfig(n_layer=1, vocab_size=50), attn_implementation="regard"
        )


@pytest.mark.usefixtures("no_dense_mask")
@pytest.mark.parametrize("name", TINY)
def test_weights_and_their_gradients_match_eager_attention(name):
    inputs = {"input_ids": IDS, "attention_mask": PADDING["right"], "output_attentions": True}
    if name == "t5":
        inputs["decoder_input_ids"] = IDS[:, :7]

    def weights(implementation):
        model = tiny(name, implementation)
        found = [
            x[:, :, :13]
            for key, each in model(**inputs).items()
            if "attentions" in key
            for x in each
        ]
        sum(x.square().sum() for x in found).backward()
        assert len(found) >= 2
        assert not any(
            "attentions" in key for key in model(**inputs | {"output_attentions": False})
        )
        return found, [x.grad if x.grad is not None else 0 * x for x in model.parameters()]

    torch.testing.assert_close(weights("regard"), weights("eager"), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_model_that_keeps_output_attentions_from_its_layers_gives_weights(monkeypatch):
    def attend_unasked(*arguments, output_attentions=None, **options):
        return attend(*arguments, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "regard", attend_unasked)
    model = tiny("llama", "regard")
    with pytest.raises(IndexError):
        model(IDS + 100, output_attentions=True)
    assert not wants_weights({})
    assert model(IDS, output_attentions=True).attentions[0].shape == (2, 4, 20, 20)


@pytest.mark.parametrize("kept", [1, 3])
@torch.no_grad()
def test_a_model_that_treats_sdpa_apart_gets_its_masks(kept):
    def logits(implementation):
        torch.manual_seed(0)
        config = transformers.Gemma4TextConfig(
            **DECODER | {"num_hidden_layers": 4},
            global_head_dim=8,
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            vocab_size_per_layer_input=50,
            hidden_size_per_layer_input=8,
        )
        model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
        return model.eval()(IDS[:1, :12], logits_to_keep=kept).logits

    torch.testing.assert_close(logits("regard"), logits("eager"), atol=1e-4, rtol=1e-4)


def test_the_models_that_branch_on_the_back_end_s_name_are_known():
    """Read a new one: it may be wrong on "regard" in a way that a mask does not mend."""
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    branch = re.compile(r"""_attn_implementation\s*(==|!=|(not )?in )[^\n]*["']sdpa["']""")
    found = {path.parent.name for path in files if branch.search(path.read_text())}
    assert found == {"gemma4", "gemma4_unified", "minimax_m3_vl"}  # The last is refused.


@torch.no_grad()
def test_packed_texts_stay_apart_in_a_compiled_model():
    model, offsets = tiny("llama", "regard"), torch.tensor([0, 8, 20], dtype=torch.int32)
    packed = {"input_ids": IDS[:1], "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    compiled = torch.compile(model, backend="eager")(**packed)[0]
    torch.testing.assert_close(compiled, model(**packed)[0])
    assert not torch.allclose(compiled, model(IDS[:1])[0], atol=1e-2)
    torch.compiler.reset()
    with pytest.raises(Exception, match="reads the values of cu_seq_lens_q"):
        torch.compile(model, backend="eager", fullgraph=True)(**packed)


@pytest.mark.parametrize(("name", "expected"), [("llama", 2), ("gemma2", 0)])
def test_a_torch_function_mode_gets_the_calls_that_sdpa_can_take(name, expected):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    model, seen = tiny(name, "regard"), []
    with Listing():
        out = model(IDS, attention_mask=PADDING["right"])[0]
    torch.testing.assert_close(
        out, model(IDS, attention_mask=PADDING["right"])[0], atol=1e-4, rtol=1e-4
    )
    assert seen.count(torch.nn.functional.scaled_dot_product_attention) == expected
