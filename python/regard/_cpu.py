"""The processor, the vector path and the thread pool."""

from dataclasses import dataclass

from regard import _core
from regard._scalars import integer


@dataclass(frozen=True)
class CpuInfo:
    name: str
    """The processor, as it names itself."""
    isa: str
    """The path in use: the widest, or REGARD_ISA."""
    available: tuple[str, ...]
    """The paths that this CPU runs, widest first."""
    threads: int
    """The size of Regard's own pool."""


def cpu_info() -> CpuInfo:
    """Describes the CPU. Raises ValueError if REGARD_ISA or REGARD_NUM_THREADS is wrong."""
    name, isa, available, threads = _core.cpu_info()
    return CpuInfo(name, isa, tuple(available), threads)


def set_num_threads(n: int) -> None:
    """Sizes the pool for NumPy arrays. Calls on torch tensors follow `torch.set_num_threads`."""
    _core.set_num_threads(integer("set_num_threads", "n", n, 1, 2**31 - 1))
