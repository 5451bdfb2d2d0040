"""The models' files. They take minutes to make, so they are kept in the user's cache."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._model.folder import find_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sizes of Llama 3.2 1B.
_LARGE = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """`make` writes it, if it is not there yet."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "regard", name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{path.name}")
        make(unfinished)
        unfinished.rename(path)
    return path


def _shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "embed_tokens", (config["vocab_size"], width)
    yield "norm", (width,)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            yield f"layers.{layer}.{name}", shape


def _write_random(path: Path) -> None:
    from safetensors.numpy import save_file

    generator = np.random.default_rng(0)

    def weights(shape: tuple[int, ...]) -> NDArray[np.float16]:
        values = generator.standard_normal(shape, np.float32) / 50 + (len(shape) == 1)
        return values.astype(np.float16)

    save_file({f"model.{name}.weight": weights(shape) for name, shape in _shapes(_LARGE)}, path)


def folder_of(model: str) -> Path:
    if model == "smollm2":
        return find_folder(SMOLLM2).path
    kept(f"{model}/config.json", lambda path: path.write_text(json.dumps(_LARGE)))
    return kept(f"{model}/model.safetensors", _write_random).parent


def _write_tokenizer(writer: Any, vocabulary: int) -> None:
    """SmolLM2's, with unused tokens up to the model's number."""
    own = json.loads((find_folder(SMOLLM2).path / "tokenizer.json").read_bytes())
    tokens = sorted(own["model"]["vocab"], key=own["model"]["vocab"].get)
    special = {token["content"] for token in own["added_tokens"]}
    spare = [f"[PAD{number}]" for number in range(len(tokens), vocabulary)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + spare)
    writer.add_token_types([3 if token in special else 1 for token in tokens] + [5] * len(spare))
    writer.add_token_merges(
        [x if isinstance(x, str) else " ".join(x) for x in own["model"]["merges"]]
    )
    writer.add_eos_token_id(tokens.index("<|im_end|>"))


def write_gguf(folder: Path, path: Path) -> None:
    """A Llama with tied embeddings, in float16."""
    import gguf
    import ml_dtypes  # noqa: F401  # It teaches numpy bfloat16.
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_bytes())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _write_tokenizer(writer, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # Each rotary pair goes side by side.
            halves = tensor.reshape(-1, 2, config["hidden_size"] // heads // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(np.float32 if tensor.ndim == 1 else np.float16, copy=False)
        writer.add_tensor(names.get_name(name, (".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_of(model: str, weights: str) -> Path:
    """As llama.cpp quantises it."""

    def quantise(path: Path) -> None:
        import llama_cpp

        source = kept(f"{model}/F16.gguf", lambda to: write_gguf(folder_of(model), to))
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) != 0:
            raise OSError(f"llama.cpp cannot quantise {str(source)!r}")

    return kept(f"{model}/{weights}.gguf", quantise)
