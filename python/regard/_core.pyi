from typing import TypeAlias

# address, dtype number, shape, strides in elements, and the object that owns the memory
Description: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...], object]

version: str
dtype_names: tuple[str, ...]
max_rank: int
max_head_dim: int

class Executor: ...

class TorchExecutor(Executor):
    def __init__(self, parallel_for: int, threads: int, /) -> None: ...

class Call:
    def __init__(
        self, function: str, arrays: dict[str, Description], scalars: dict[str, float], /
    ) -> None: ...
    @property
    def out_shape(self) -> tuple[int, ...]: ...
    def forward(
        self,
        out: Description,
        lse: Description | None,
        state: Description | None,
        executor: Executor,
    ) -> None: ...

def merge(
    outputs: list[Description],
    lses: list[Description],
    out: Description,
    lse: Description,
    executor: Executor,
    /,
) -> None: ...
def default_executor() -> Executor: ...
def set_num_threads(count: int, /) -> None: ...
def cpu_info() -> tuple[str, str, list[str], int]: ...
def exercise(dtype: int, rounds: int, executor: Executor, /) -> float: ...
def read_through(buffer: Description, executor: Executor, /) -> int: ...
