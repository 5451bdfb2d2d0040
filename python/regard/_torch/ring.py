"""Passing tensors round the ranks of a process group, so that no failure leaves a rank waiting."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NOTE_BYTES = 1024
# Tags keep the streams of messages apart.
_NOTES, _SHARES, _SUMS, _NEVER_SENT = range(7100, 7140, 10)


def _nothing() -> list[Tensor]:
    return []


class Ring:
    def __init__(self, function: str, group: Any) -> None:
        if not dist.is_initialized():
            raise ValueError(
                f'{function}: there is no process group: call init_process_group("gloo")'
            )
        self._function = function
        self._group = group
        self._agreed_to_stop = False
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"{function}: this process is not in the group")
        self._backends = dict(x.split(":") for x in dist.get_backend_config(group).split(","))

    def _carrier(self, x: Tensor) -> torch.device:
        """Where a tensor must be to travel: gloo sends from the host, and NCCL from a GPU."""
        if x.is_cuda and self._backends.get("cuda") == "nccl":
            return x.device
        return torch.device("cpu" if "cpu" in self._backends else "cuda")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A rank that fails alone closes its connections, and so the others fail too."""
        try:
            yield
        except BaseException as error:
            if self._agreed_to_stop:
                raise
            # gloo closes them all when a receive times out.
            for other in range(self.size if self._backends.get("cpu") == "gloo" else 0):
                if other != self.rank:
                    with contextlib.suppress(RuntimeError):
                        never: Any = dist.irecv(
                            torch.empty(1), None, self._group, _NEVER_SENT, other
                        )
                        never.wait(timedelta(milliseconds=1))
            if isinstance(error, RuntimeError):
                raise RuntimeError(
                    f"{self._function}: rank {self.rank} cannot go on, "
                    f"and another rank may have died: {error}"
                ) from error
            raise

    def _with_neighbour(self, operation: Any, x: Tensor, step: int, tag: int) -> list[dist.P2POp]:
        peer = (self.rank + step) % self.size
        return [dist.P2POp(operation, x, None, self._group, tag, peer)] if x.numel() else []

    def pass_on(
        self, tensors: Sequence[Tensor], length: int, dim: int, tag: int
    ) -> Callable[[], list[Tensor]]:
        """Starts to send `tensors` to the next rank, and to receive the like of them, of `length`
        along `dim`, from the one before. The result waits for both."""
        if self.size == 1:
            return lambda: list(tensors)
        sent = [x.to(self._carrier(x)).contiguous() for x in tensors]
        received, operations = [], []
        for number, x in enumerate(sent):
            shape = list(x.shape)
            shape[dim] = length
            received.append(x.new_empty(shape))
            operations += self._with_neighbour(dist.irecv, received[-1], -1, tag + number)
            operations += self._with_neighbour(dist.isend, x, 1, tag + number)
        requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> list[Tensor]:
            while requests:
                requests.pop().wait()
            sent.clear()
            return [x.to(like.device) for x, like in zip(received, tensors, strict=True)]

        return wait

    def circulate(
        self, shares: list[Tensor], lengths: Sequence[int], dim: int, tag: int = _SHARES
    ) -> Iterator[tuple[int, list[Tensor]]]:
        """Gives each rank and its shares, ours first. The next arrive while the caller works."""
        for step in range(self.size):
            owner = (self.rank - step) % self.size
            last = step + 1 == self.size
            coming = _nothing if last else self.pass_on(shares, lengths[owner - 1], dim, tag)
            yield owner, shares
            shares = coming()

    def agree(self, describe: Callable[[], tuple[int, dict[str, Any]]]) -> list[int]:
        """`describe` checks this rank's call, and gives its length and what must be the same on all
        ranks. Returns all lengths, or raises on every rank and leaves the group usable."""
        failure = None
        try:
            length, facts = describe()
            note = {"length": length, "facts": {name: str(fact) for name, fact in facts.items()}}
        except Exception as error:
            failure, note = error, {"error": ascii(str(error))[1:-1][:400]}
        padded = bytearray(json.dumps(note).encode().ljust(_NOTE_BYTES))
        own = [torch.frombuffer(padded, dtype=torch.uint8)]
        arrivals = self.circulate(own, [_NOTE_BYTES] * self.size, 0, _NOTES)
        notes = {rank: json.loads(each.numpy().tobytes()) for rank, (each,) in arrivals}

        self._agreed_to_stop = True
        if failure is not None:
            raise failure
        for rank, theirs in notes.items():
            if "error" in theirs:
                raise ValueError(f"{self._function}: rank {rank} was refused: {theirs['error']}")
        for rank, theirs in sorted(notes.items()):
            for name, fact in theirs["facts"].items():
                if fact != (first := notes[0]["facts"].get(name)):
                    raise ValueError(
                        f"{self._function}: the ranks disagree on {name}: "
                        f"rank 0 has {first}, and rank {rank} has {fact}"
                    )
        self._agreed_to_stop = False
        return [notes[rank]["length"] for rank in range(self.size)]


class Relay:
    """Sums that follow the shares of `Ring.circulate` one step behind, and end at their owner."""

    def __init__(self, ring: Ring, lengths: Sequence[int]) -> None:
        self._ring = ring
        self._lengths = lengths
        self._own: list[Tensor] = []
        self._coming: Callable[[], list[Tensor]] = _nothing

    def _joined(self, terms: list[Tensor]) -> list[Tensor]:
        for term, earlier in zip(terms, self._coming(), strict=False):
            term += earlier
        return terms

    def add(self, owner: int, terms: list[Tensor]) -> None:
        if owner == self._ring.rank:
            self._own = terms
        else:
            self._coming = self._ring.pass_on(
                self._joined(terms), self._lengths[owner - 1], -2, _SUMS
            )

    def finish(self) -> list[Tensor]:
        return self._joined(self._own)
