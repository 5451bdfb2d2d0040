"""Small random models of each family, saved by Transformers."""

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
}


def save_tiny(folder, family, dtype=torch.float32, seed=0, sizes=None, noise=0.2, **saving):
    """Returns the model that it saved, in float64."""
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**settings | (sizes or {}))).eval().requires_grad_(False)
    for parameter in model.parameters():  # Biases start as 0 and norms as 1, which would hide much.
        parameter += noise * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    _learn_tokenizer(demo_text(), 400).save(str(folder / "tokenizer.json"))
    return kind.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
