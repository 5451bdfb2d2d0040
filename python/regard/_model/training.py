"""A run of `regard train`: its tokenizer, its batches, its schedule and its folder."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._outputs import write_file

CHECKPOINT = "checkpoint.safetensors"
_HELD_OUT_SHARE = 0.1
_HELD_OUT_WINDOWS = 64
_PIECE = 1 << 16  # Characters. A tokenizer takes a hundred bytes for each.


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int = 1000
    layers: int = 4
    width: int = 128
    heads: int = 4
    length: int = 256
    batch: int = 8
    vocabulary: int = 1024
    learning_rate: float = 3e-3
    seed: int = 0

    def rate(self, step: int) -> float:
        """Rises over the first twentieth of the steps, and falls on a cosine to a tenth."""
        rise = min((step + 1) / max(self.steps // 20, 1), 1)
        return self.learning_rate * rise * (0.55 + 0.45 * math.cos(math.pi * step / self.steps))


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space, where the tokenizer would cut too."""
    begin = 0
    while begin < len(text):
        end = text.find(" ", begin + _PIECE, begin + 2 * _PIECE)
        end = begin + 2 * _PIECE if end < 0 else end
        yield text[begin:end]
        begin = end


def _learn_tokenizer(text: str, vocabulary: int) -> tokenizers.Tokenizer:
    """Byte-level BPE, so that any text has tokens."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=min(vocabulary, 256 + 4 * len(text), 1 << 24),
        min_frequency=2,
        max_token_length=32,
        initial_alphabet=bytewise.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_pieces(text), trainer)
    return tokenizer


def _windows(ids: NDArray[Any], length: int) -> NDArray[Any]:
    return np.lib.stride_tricks.sliding_window_view(ids, min(length + 1, len(ids)))


class Run:
    """Goes on from the folder's checkpoint if there is one. `given` has the settings that the user
    chose; the others are the checkpoint's, or else the defaults."""

    def __init__(self, text: str, folder: Path, given: Mapping[str, Any]) -> None:
        self.folder = folder
        split = len(text) - max(int(len(text) * _HELD_OUT_SHARE), 1)
        digest = hashlib.sha256(text.encode()).hexdigest()
        if not self._resume(digest, given):
            self._start(text[:split], digest, Settings(**given))
        self.training, self.held_out = self._encode(text[:split]), self._encode(text[split:])
        if min(len(self.training), len(self.held_out)) < 2:
            raise ValueError(f"the text has {len(text)} characters, too few to hold a tenth out")

    def _start(self, text: str, digest: str, settings: Settings) -> None:
        for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            if (self.folder / name).exists() and not (self.folder / CHECKPOINT).exists():
                raise ValueError(
                    f"{str(self.folder)!r} has a {name} and no checkpoint: choose another --output"
                )
        self.settings = settings
        self._tokenizer = _learn_tokenizer(text, settings.vocabulary)
        self._trainer = _core.Trainer(
            vocabulary=self._tokenizer.get_vocab_size(),
            width=settings.width,
            layers=settings.layers,
            heads=settings.heads,
            max_length=settings.length,
            seed=settings.seed,
            metadata={
                "text_sha256": digest,
                "settings": json.dumps(dataclasses.asdict(settings)),
                "tokenizer": self._tokenizer.to_str(),
            },
        )

    def _resume(self, digest: str, given: Mapping[str, Any]) -> bool:
        """False if there is no checkpoint, or one of a run that never took a step."""
        path = self.folder / CHECKPOINT
        if not path.exists():
            return False
        self._trainer = _core.Trainer.load(os.fsencode(path))
        kept = self._trainer.metadata()
        advice = "choose another --output to start afresh"
        if "settings" not in kept:
            raise ValueError(f"{str(path)!r} was not made by `regard train`: {advice}")
        earlier = json.loads(kept["settings"])
        if self.steps_done == 0 and (
            kept["text_sha256"] != digest or earlier != earlier | dict(given)
        ):
            return False
        if kept["text_sha256"] != digest:
            raise ValueError(f"{str(path)!r} was trained on another text: {advice}")
        for name, value in given.items():
            if name != "steps" and value != earlier[name]:
                raise ValueError(
                    f"--{name.replace('_', '-')} is {value}, but {str(path)!r} was started with "
                    f"{earlier[name]}: leave it out to go on, or {advice}"
                )
        self.settings = Settings(**{**earlier, **given})
        if self.steps_done > self.settings.steps:
            raise ValueError(
                f"{str(path)!r} is at step {self.steps_done}, past --steps {self.settings.steps}: "
                "give more to go on"
            )
        self._tokenizer = tokenizers.Tokenizer.from_str(kept["tokenizer"])
        return True

    def _encode(self, text: str) -> NDArray[np.int32]:
        parts = [np.array(self._tokenizer.encode(each).ids, np.int32) for each in _pieces(text)]
        return np.concatenate([np.empty(0, np.int32), *parts])

    @property
    def steps_done(self) -> int:
        return self._trainer.steps()

    def step(self) -> float:
        """A batch depends only on the seed and the step's number, so no generator is saved."""
        settings, number = self.settings, self.steps_done
        windows = _windows(self.training, settings.length)
        draws = np.random.SeedSequence([settings.seed, number]).generate_state(
            settings.batch, np.uint64
        )
        batch = windows[draws % np.uint64(len(windows))]
        try:
            return self._trainer.step(_arrays.views(batch=batch), settings.rate(number))
        except MemoryError:
            raise MemoryError(
                f"a step of {settings.batch:,} windows of {settings.length:,} tokens does not fit "
                "in memory: lower --batch, --length, --width or --layers"
            ) from None

    def held_out_loss(self) -> float:
        windows = _windows(self.held_out, self.settings.length)
        windows = windows[:: max(self.settings.length, len(windows) // _HELD_OUT_WINDOWS)]
        size = self.settings.batch
        batches = [windows[first : first + size] for first in range(0, len(windows), size)]
        total = sum(self._trainer.loss(_arrays.views(batch=each)) * len(each) for each in batches)
        return total / len(windows)

    def save(self) -> None:
        """The checkpoint comes first, since all else can be made again from it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._trainer.save(os.fsencode(self.folder / CHECKPOINT))
        self._write_model(lambda _name: True)

    def mend(self) -> None:
        """Writes the files that a killed `save` did not get to, and leaves a user's later ones."""
        saved = (self.folder / CHECKPOINT).stat().st_mtime_ns

        def is_stale(name: str) -> bool:
            path = self.folder / name
            return not path.exists() or path.stat().st_mtime_ns <= saved

        self._write_model(is_stale)

    def _write_model(self, wanted: Callable[[str], bool]) -> None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": self.settings.length,
        }
        if wanted("tokenizer.json"):
            write_file(self.folder / "tokenizer.json", self._tokenizer.to_str())
        if wanted("tokenizer_config.json"):
            write_file(self.folder / "tokenizer_config.json", json.dumps(settings, indent=2))
        if wanted("config.json") or wanted("model.safetensors"):
            self._trainer.save_model(os.fsencode(self.folder))
