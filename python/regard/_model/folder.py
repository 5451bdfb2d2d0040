"""A model's folder: on the disk, or fetched from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from regard import _core
from regard._scalars import file_path

_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
]


class UnavailableError(OSError):
    """The Hub does not give the model, and its cache does not have it."""


def _download(name: str) -> Path:
    import huggingface_hub

    def fetch(files: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
        except Exception as error:  # Its own errors and its HTTP client's have no common base.
            cause = str(error).strip().partition("\n")[0]
            raise UnavailableError(
                f"Model.load: {name!r} is not a folder, and cannot be fetched from the "
                f"Hugging Face Hub: {cause}"
            ) from None

    try:
        known = huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
    except ValueError:  # No repository can have this name.
        raise FileNotFoundError(f"Model.load: there is no folder {name!r}") from None
    if not isinstance(known, str):  # What cannot run is refused before gigabytes are fetched.
        _core.check_config(fetch(["config.json"]) / "config.json")
    return fetch(_FILES)


def find_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    path = Path(os.fsdecode(file_path("Model.load", name_or_folder))).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"Model.load: {str(path)!r} is a file, expected a model's folder")
    if not isinstance(name_or_folder, str):
        raise FileNotFoundError(f"Model.load: there is no folder {str(path)!r}")
    return _download(name_or_folder)


def read_settings(path: Path) -> dict[str, Any]:
    """An empty dictionary if there is no such file."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{str(path)!r} is not a JSON object")
    return settings
