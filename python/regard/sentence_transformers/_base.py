"""What both classes have: loading, prompts, and the arguments that Regard has no use for."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from regard._model.embedding import EmbeddingSettings
from regard._model.folder import UnavailableError
from regard._model.model import Model
from regard._scalars import integer, text

# These change no result.
_IGNORED = (
    "batch_size",
    "show_progress_bar",
    "chunk_size",
    "trust_remote_code",
    "model_card_data",
    "use_kernels",
    "keep_in_fp32_modules",
)
_ONLY = {
    "device": "cpu",
    "backend": "torch",
    "precision": "float32",
    "output_value": "sentence_embedding",
}
_EMPTY = (
    "modules",
    "pool",
    "model_kwargs",
    "processor_kwargs",
    "tokenizer_kwargs",
    "config_kwargs",
)


def refuse_others(function: str, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _IGNORED or (name in _EMPTY and not value):
            continue
        if name in _ONLY and (
            str(value) == _ONLY[name] or (value is None and name != "output_value")
        ):
            continue
        expected = repr(_ONLY[name]) if name in _ONLY else "none"
        raise ValueError(
            f"{function}: Regard does not support {name}={value!r:.80}, expected {expected}"
        )


def as_asked(rows: NDArray[Any], to_numpy: bool, to_tensor: bool, single: bool) -> Any:
    result: Any = rows
    if to_tensor or not to_numpy:
        from regard._torch.tensors import adopt

        result = adopt("regard", "the result", rows)
    return result[0] if single else result if to_tensor or to_numpy else list(result)


def as_array(value: Any) -> NDArray[np.float32]:
    return np.asarray(value.detach().float() if hasattr(value, "detach") else value, np.float32)


class Base:
    _ORGANISATION: str
    """Where a name without one is looked for first."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        prompts: dict[str, str] | None,
        default_prompt_name: str | None,
        arguments: dict[str, Any],
    ) -> None:
        loading = [None, arguments.pop("quantize", None), arguments.pop("revision", None)]
        hub = {
            theirs: arguments.pop(ours)
            for ours, theirs in (
                ("cache_folder", "cache_dir"),
                ("token",) * 2,
                ("local_files_only",) * 2,
            )
            if ours in arguments
        }
        refuse_others(type(self).__name__, arguments)
        if isinstance(name, str) and "/" not in name and not Path(name).exists():
            try:
                self._model = Model._load(f"{self._ORGANISATION}/{name}", *loading, **hub)
            except UnavailableError:
                self._model = Model._load(name, *loading, **hub)
        else:
            self._model = Model._load(name, *loading, **hub)
        settings = self._settings()
        saved = settings.model.object("prompts")
        self.prompts: dict[str, str] = dict(prompts or {})
        for key in saved.values:
            self.prompts[key] = self.prompts.get(key) or saved.get(key, str, default="")
        self.default_prompt_name = default_prompt_name or settings.model.get(
            "default_prompt_name", str
        )
        self.max_seq_length: int = settings.length

    def _settings(self) -> EmbeddingSettings:
        return EmbeddingSettings(self._model._folder, self._model.info.max_length)

    def _length(self, function: str) -> int:
        return integer(function, "max_seq_length", self.max_seq_length, 1)

    def _prompt(self, function: str, prompt: str | None, name: str | None) -> str:
        name = self.default_prompt_name if name is None else name
        if prompt is None and name is not None and name not in self.prompts:
            raise ValueError(
                f"{function}: there is no prompt {name!r}, expected one of {list(self.prompts)}"
            )
        return text(
            function, "prompt", self.prompts.get(name or "", "") if prompt is None else prompt
        )

    def eval(self) -> Self:
        return self

    def to(self, device: Any) -> Self:
        refuse_others("to", {"device": device})
        return self
