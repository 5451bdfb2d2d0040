"""GGUF files, written by the `gguf` package as llama.cpp's converter would write them."""

import json
import math

import gguf
import numpy as np
import safetensors.numpy
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

# Where a unit's 16-bit factors lie, for the types that the package can only read.
_FACTORS = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.IQ4_NL: (0,)}
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def stored_as(kind, values):
    """For those types it makes up other values of about the same size."""
    if kind not in _FACTORS:
        return gguf.quantize(values, kind)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(values.view(np.uint32)[0, :4])
    units = generator.integers(0, 256, (values.size // elements, size), np.uint8)
    factors = generator.uniform(0.5, 1, (len(units), 1))
    for _ in range(2):  # The second time with the size that the first gave.
        for place, share in zip(_FACTORS[kind], (1, 8), strict=False):
            units[:, place : place + 2] = (share * factors).astype(np.float16).view(np.uint8)
        factors *= values.std() / gguf.dequantize(units, kind).std()
    return units.reshape(len(values), -1)


def _rotary_divisors(rotary, head_dim):
    """Llama 3 slows the long waves, and blends those between."""
    waves = 2 * math.pi * rotary["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    low, high = rotary["low_freq_factor"], rotary["high_freq_factor"]
    blend = np.clip((rotary["original_max_position_embeddings"] / waves - low) / (high - low), 0, 1)
    return (1 / ((1 - blend) / rotary["factor"] + blend)).astype(np.float32)


def convert(folder):
    """The metadata and the float32 tensors of a model's folder."""
    config = json.loads((folder / "config.json").read_text())
    family = {"mistral": "llama", "gemma3_text": "gemma3"}.get(
        config["model_type"], config["model_type"]
    )
    width, heads, layers, length = (
        config.get(usual, config.get(other))
        for usual, other in (
            ("hidden_size", "n_embd"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
            ("max_position_embeddings", "n_positions"),
        )
    )
    head_dim = config.get("head_dim", width // heads)
    settings = {
        "context_length": length,
        "embedding_length": width,
        "feed_forward_length": config.get("intermediate_size", 4 * width),
        "block_count": layers,
        "attention.head_count": heads,
    }
    tensors = {}
    if rotary := config.get("rope_parameters"):
        if local := rotary.get("sliding_attention"):
            settings |= {
                "rope.freq_base_swa": local["rope_theta"],
                "attention.sliding_window_pattern": 2,
            }
            rotary = rotary["full_attention"]
        if window := config.get("sliding_window"):
            settings["attention.sliding_window"] = window
        if rotary["rope_type"] in ("linear", "yarn"):
            settings |= {
                "rope.scaling.type": rotary["rope_type"],
                "rope.scaling.factor": rotary["factor"],
            }
        if rotary["rope_type"] == "yarn":
            settings["rope.scaling.original_context_length"] = rotary[
                "original_max_position_embeddings"
            ]
        settings |= {
            "attention.head_count_kv": config["num_key_value_heads"],
            "attention.key_length": head_dim,
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": rotary["rope_theta"],
        }
        if rotary["rope_type"] == "llama3":
            tensors["rope_freqs.weight"] = _rotary_divisors(rotary, head_dim)
    else:
        epsilon = config.get("layer_norm_eps", config.get("layer_norm_epsilon"))
        settings["attention.layer_norm_epsilon"] = epsilon
    names = gguf.get_tensor_name_map(_ARCHITECTURES[family], layers)
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if name.startswith("cls."):
            continue
        if family == "gpt2" and ".c_" in name:
            tensor = np.ascontiguousarray(tensor.T)
        if family == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor + 1
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.reshape(-1, 2, head_dim // 2, width).swapaxes(1, 2).reshape(-1, width)
        tensors[names.get_name(name.removeprefix("bert."), (".weight", ".bias"))] = tensor
    metadata = {f"{family}.{key}": value for key, value in settings.items()}
    return {"general.architecture": family} | metadata, tensors


def tokenizer_keys(kind, **keys):
    return {f"tokenizer.ggml.{key}": value for key, value in ({"model": kind} | keys).items()}


def convert_tokenizer(path, **keys):
    """The metadata of a tokenizer.json with byte-level BPE or WordPiece."""
    own = json.loads(path.read_text("utf-8"))
    added = {each["content"]: each for each in own["added_tokens"]}
    ids = own["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED}
    types = [int(kinds[added[x]["special"]] if x in added else TokenType.NORMAL) for x in tokens]
    if "merges" in own["model"]:
        merges = [x if isinstance(x, str) else " ".join(x) for x in own["model"]["merges"]]
        return tokenizer_keys("gpt2", tokens=tokens, token_type=types, merges=merges, **keys)
    marked = [x if x in added else x[2:] if x.startswith("##") else f"▁{x}" for x in tokens]
    return tokenizer_keys("bert", tokens=marked, token_type=types, **keys)


def write(path, metadata, tensors, **options):
    """A tensor is an array, or its bytes and its type. `options` are the writer's."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
