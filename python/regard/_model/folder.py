"""A model's folder or GGUF file: on the disk, or fetched from the Hugging Face Hub."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from regard import _core
from regard._scalars import file_path, text

SENTENCE_CONFIGS = [
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
"""The first of these that a folder has counts."""

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]


class UnavailableError(OSError):
    """The Hub does not give the model, and its cache does not have it."""


@dataclass(frozen=True)
class Folder:
    path: Path
    """A GGUF file is like a folder with none of the files of settings."""
    unknown: frozenset[str] = frozenset()
    """Files that the model may have: they are not in the cache, and the Hub gives no answer."""
    commit: str | None = None
    """For what came from the Hub."""


class _Download:
    """File by file, since only so can a file that the model lacks be told from one that an
    earlier program had no use for."""

    def __init__(self, name: str, revision: str | None = None, **hub: Any) -> None:
        self._name = name
        self._hub = hub
        self._revision = revision
        self._snapshot: Path | None = None
        self._failure = ""
        self.unknown: set[str] = set()

    @property
    def commit(self) -> str | None:
        return self._snapshot.name if self._snapshot else None

    def _note_absence(self, file: str) -> None:
        """As the Hub's library does itself, but not for the answers of a mirror."""
        assert self._snapshot is not None
        mark = self._snapshot.parents[1] / ".no_exist" / self._snapshot.name / file
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def optional(self, file: str) -> Path | None:
        import huggingface_hub as hub

        revision = self.commit or self._revision
        cached = hub.try_to_load_from_cache(self._name, file, self._hub.get("cache_dir"), revision)
        if self.commit and cached is not None:  # A path, or a mark that there is no such file.
            return Path(cached) if isinstance(cached, str) else None
        if not self._failure:
            try:
                path = Path(hub.hf_hub_download(self._name, file, revision=revision, **self._hub))
            except Exception as error:  # Its own errors and its HTTP client's have no common base.
                response = getattr(error.__cause__ or error, "response", None)
                if self.commit and getattr(response, "status_code", None) == 404:
                    self._note_absence(file)
                    return None
                self._failure = str(error).strip().partition("\n")[0] or type(error).__name__
            else:
                self._snapshot = self._snapshot or path.parents[file.count("/")]
                return path
        self.unknown.add(file)
        return None

    def required(self, file: str) -> Path:
        if path := self.optional(file):
            return path
        wants_file = file == "config.json" and "gguf" in self._name.lower()
        advice = f". For a GGUF file, add its name: {self._name}/FILE.gguf" if wants_file else ""
        raise UnavailableError(
            f"Model.load: {self._name!r} is not a folder, and its {file} cannot be fetched from "
            f"the Hugging Face Hub: {self._failure or 'the model has no such file'}{advice}"
        )

    def weights(self) -> None:
        if self.optional("model.safetensors"):
            return
        if index := self.optional("model.safetensors.index.json"):
            for shard in _names_in(index, "weight_map"):
                self.required(shard)
        elif self._failure:
            self.required("model.safetensors")

    def sentence_files(self) -> None:
        if not (modules := self.optional("modules.json")):
            return
        for place in _names_in(modules, "path"):
            name = f"{place}/config.json"
            if self.optional(name):
                if "dense" in name.lower():
                    self.optional(f"{place}/model.safetensors")
            elif "normalize" in name.lower():  # Only newer libraries write a file for it.
                self.unknown.discard(name)
        self.optional("config_sentence_transformers.json")
        any(map(self.optional, SENTENCE_CONFIGS))
        # Whatever fetched modules.json asked for these too.
        self.unknown -= {"config_sentence_transformers.json", *SENTENCE_CONFIGS}


def _names_in(path: Path, key: str) -> list[str]:
    """Of the files or folders in an index of weights, or in modules.json. If it is damaged, the
    loader will say how."""
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        data = json.loads(path.read_bytes())
        names = data[key].values() if isinstance(data, dict) else [each[key] for each in data]
        return sorted({name for name in names if name == PurePosixPath(name).name} - {"", ".."})
    return []


def _first(download: _Download, file: str, name: str) -> Path:
    try:
        return download.required(file)
    except ValueError:  # No repository can have this name.
        raise FileNotFoundError(f"Model.load: there is no folder {name!r}") from None


def _download(name: str, revision: str | None, **hub: Any) -> Folder:
    download = _Download(name, revision, **hub)
    folder = _first(download, "config.json", name).parent
    download.optional("adapter_config.json")
    _core.check_config(folder)  # What cannot run is refused before gigabytes are fetched.
    for file in ("generation_config.json", *_TOKENIZER_FILES):
        download.optional(file)
    if not (folder / "tokenizer.json").exists():
        download.optional("vocab.txt")
    download.sentence_files()
    download.weights()
    return Folder(folder, frozenset(download.unknown), download.commit)


def _download_gguf(name: str, revision: str | None, **hub: Any) -> Folder:
    found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", name)
    if not found or Path(found[1]).is_dir() or ".." in found[2].split("/"):
        raise FileNotFoundError(f"Model.load: there is no file {name!r}")
    download = _Download(found[1], revision, **hub)
    first, *others = gguf_parts(found[2])
    path = _first(download, first, name)
    for other in others:
        download.required(other)
    return Folder(path, commit=download.commit)


def gguf_parts(name: str) -> list[str]:
    """The first has the metadata."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name, re.DOTALL)
    numbers = range(1, int(found[2]) + 1) if found else []
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in numbers if found] or [name]


def _local(given: str | os.PathLike[str]) -> Path | None:
    """None for what may be a name on the Hub."""
    path = Path(os.fsdecode(file_path("Model.load", given))).expanduser()
    if path.exists():
        return path.absolute()
    if not isinstance(given, str) or path.suffix == ".json":
        kind = "file" if path.suffix.lower() in (".gguf", ".json") else "folder"
        raise FileNotFoundError(f"Model.load: there is no {kind} {str(path)!r}")
    return None


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def find_folder(
    name_or_folder: str | os.PathLike[str], revision: str | None = None, **hub: Any
) -> Folder:
    """`hub` has further arguments of the Hub's `hf_hub_download`."""
    if revision is not None:
        text("Model.load", "revision", revision)
    path = _local(name_or_folder)
    if path is None:
        name = str(name_or_folder)
        is_file = name.lower().endswith(".gguf")
        return (_download_gguf if is_file else _download)(name, revision, **hub)
    if revision is not None:
        raise ValueError(
            f"Model.load: revision is given, expected none for {str(path)!r} on the disk"
        )
    if not path.is_dir() and not _is_gguf(path):
        raise NotADirectoryError(
            f"Model.load: {str(path)!r} is a file, expected a model's folder or a GGUF file"
        )
    if not (path / "config.json").exists() and (files := sorted(path.glob("*.gguf"))):
        raise FileNotFoundError(
            f"Model.load: {str(path)!r} has no config.json: name one of its GGUF files, "
            f"such as {str(files[0])!r}"
        )
    return Folder(path)


def find_tokenizer(given: str | os.PathLike[str]) -> Path:
    """A folder, or a tokenizer.json."""
    if path := _local(given):
        if _is_gguf(path):
            raise ValueError(
                "Model.load: tokenizer is a GGUF file, expected a folder or a tokenizer.json"
            )
        return path
    download = _Download(str(given))
    folder = _first(download, "tokenizer.json", str(given)).parent
    for file in ("config.json", *_TOKENIZER_FILES):
        download.optional(file)
    return folder
