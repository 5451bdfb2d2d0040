"""Small random models of each family, saved by Transformers."""

import copy
import re

import torch
import transformers

from regard._model.demo import demo_text
from regard._model.training import _learn_tokenizer

_SIZES = {
    "vocab_size": 400,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_NO_STOP = {"bos_token_id": None, "eos_token_id": None}
_GROUPED = _SIZES | _NO_STOP | {"num_key_value_heads": 2}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 900.0,
    "factor": 4.0,
    "original_max_position_embeddings": 40,
}
_GEMMA = _GROUPED | {
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_VISION |= {"image_size": 4, "patch_size": 4}
FAMILIES = {
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 400, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 160} | _NO_STOP,
    ),
    "bert": ("BertForMaskedLM", _SIZES),
    "roberta": ("RobertaForMaskedLM", _SIZES),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _SIZES | {"tie_word_embeddings": False}),
    "llama": ("LlamaForCausalLM", _SIZES | _NO_STOP | {"num_key_value_heads": 2, "head_dim": 16}),
    "llama3": (
        "LlamaForCausalLM",
        _SIZES | _NO_STOP | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    ),
    "qwen2": ("Qwen2ForCausalLM", _SIZES | {"num_key_value_heads": 1}),
    "qwen2-window": (
        "Qwen2ForCausalLM",
        _GROUPED | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 16, "rope_parameters": _YARN}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 9}),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"vocab_size": 400, "dim": 48, "hidden_dim": 72, "n_layers": 2, "n_heads": 4},
    ),
    "mpnet": ("MPNetForMaskedLM", _SIZES),
    "modernbert": (
        "ModernBertForMaskedLM",
        _SIZES
        | _NO_STOP
        | {"local_attention": 20, "pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2},
    ),
}
_T5 = {"vocab_size": 400, "d_model": 48, "d_kv": 8, "d_ff": 72, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0, "eos_token_id": None}
OTHERS = {
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan-t5": (
        "T5ForConditionalGeneration",
        _T5
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}
        | {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 40},
    ),
    "t5-encoder": ("T5EncoderModel", _T5),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA, "mm_tokens_per_image": 1, "vision_config": _VISION},
    ),
}


def save_tiny(
    folder, family, dtype=torch.float32, seed=0, sizes=None, noise=0.2, task=None, **saving
):
    """Returns the model that it saved, in float64."""
    name, settings = (FAMILIES | OTHERS)[family]
    if task is not None:
        name = re.sub("(For|LMHead).*", task, name)
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = (
        kind(kind.config_class(**copy.deepcopy(settings | (sizes or {}))))
        .eval()
        .requires_grad_(False)
    )
    for parameter in model.parameters():  # Biases start as 0 and norms as 1, which would hide much.
        parameter += noise * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    _learn_tokenizer(demo_text(), 400).save(str(folder / "tokenizer.json"))
    return kind.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
