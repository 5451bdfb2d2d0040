from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias

# address, dtype number, shape, strides in elements, device, and the object that owns the memory
Description: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...], int, object]

version: str
dtype_names: tuple[str, ...]
host_device: int
max_rank: int
max_head_dim: int
option_names: tuple[str, ...]
tokenizer_classes: dict[str, str]

masks: Any

class SkipReport:
    tiles: int
    skipped: int
    bound: float

class Executor: ...

class TorchExecutor(Executor):
    def __init__(self, parallel_for: int, threads: int, /) -> None: ...

# device, stream, scratch and the address of a seed's offset. None in a build without CUDA.
cuda_stream: Callable[[int, int, Callable[[int], int], int], Executor] | None

class Views:
    def __init__(
        self,
        describe: Callable[[str, str, Any], Description],
        function: str,
        arrays: Mapping[str, Any],
        /,
    ) -> None: ...
    def dtype(self, name: str, /) -> int: ...

operation_names: tuple[str, ...]
max_program_nodes: int

class Program:
    def __init__(
        self, nodes: Sequence[Any], tables: Views, group: int, gradients: Views | None, /
    ) -> None: ...
    def classify_blocks(
        self,
        shape: Sequence[int],
        block: Sequence[int],
        arrays: Views,
        wide: bool,
        executor: Executor,
        /,
    ) -> None: ...
    def mask_from_blocks(
        self, shape: Sequence[int], block: Sequence[int], arrays: Views, wide: bool, /
    ) -> Any: ...

class DeltaCall:
    def __init__(self, arrays: Views, scale: float | None, normalize: bool, /) -> None: ...
    @property
    def state_shape(self) -> tuple[int, ...]: ...
    def forward(self, outputs: Views, executor: Executor, /) -> None: ...
    def backward(self, inputs: Views, gradients: Views, executor: Executor, /) -> None: ...

class Call:
    def __init__(
        self,
        function: str,
        arrays: Views,
        scalars: dict[str, Any],
        /,
        program: Program | None = None,
    ) -> None: ...
    @property
    def out_shape(self) -> tuple[int, ...]: ...
    @property
    def gradient_shapes(self) -> tuple[tuple[int, ...], ...]: ...
    def forward(self, outputs: Views, executor: Executor, /) -> None: ...
    def tangent(
        self, direction: Call, inputs: Views, outputs: Views, executor: Executor, /
    ) -> None: ...
    def backward(
        self, inputs: Views, gradients: Views, executor: Executor, /, direction: Call | None = None
    ) -> None: ...

# `arrays` are q, k, v, mask and bias.
def attend_cache_directly(
    cache: KVCache,
    sequences: list[Any],
    q: object,
    layer: object,
    options: dict[str, Any],
    defaults: dict[str, Any],
    records_gradients: bool,
    executor: Executor,
) -> Any: ...
def attend_directly(
    q: object,
    k: object,
    v: object,
    options: dict[str, Any],
    defaults: dict[str, Any] | None,
    tokens_first: bool,
    records_gradients: bool,
    executor: Executor,
    /,
) -> Any: ...
def attend_paged(
    inputs: Views, scalars: dict[str, Any], outputs: Views, executor: Executor, /
) -> None: ...

class CacheFullError(ValueError): ...

class KVCache:
    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        value_dim: int | None,
        dtype: int,
        page_size: int,
        max_bytes: int | None,
        metadata: dict[str, str],
        windows: list[int],
        /,
    ) -> None: ...
    # The arguments above
    def options(
        self,
    ) -> tuple[int, int, int, int, int, int, int | None, dict[str, str], list[int]]: ...
    def bytes_used(self) -> int: ...
    def sequences(self) -> list[int]: ...
    def length(self, sequence: int, layer: int, /) -> int: ...
    def new_sequence(self) -> int: ...
    def fork(self, sequence: int, /) -> int: ...
    def truncate(self, sequence: int, length: int, /) -> None: ...
    def evict(
        self,
        sequence: int,
        first: int,
        recent: int,
        base: float | None,
        frequencies: list[float],
        dims: int | None,
        interleaved: bool,
        /,
    ) -> int: ...
    def release(self, sequence: int, /) -> None: ...
    def append(self, sequence: int, layer: int, arrays: Views, executor: Executor, /) -> None: ...
    def read(self, sequence: int, layer: int, arrays: Views, /) -> bool: ...
    def attend(
        self,
        sequences: list[int],
        layer: int,
        inputs: Views,
        scalars: dict[str, Any],
        outputs: Views,
        executor: Executor,
        /,
    ) -> None: ...
    def least_length(self, sequence: int, /) -> int: ...
    def save(self, path: bytes, metadata: dict[str, str], /) -> None: ...
    @staticmethod
    def load(path: bytes, /) -> KVCache: ...

# outputs, lses, [out, lse]
def merge(lists: list[list[Description]], executor: Executor, /) -> None: ...

# outputs, lses, [d_out, d_lse], d_outputs, d_lses
def merge_backward(lists: list[list[Description]], executor: Executor, /) -> None: ...
def rope(
    arrays: Views,
    base: float,
    interleaved: bool,
    dims: int | None,
    inverse: bool,
    executor: Executor,
) -> None: ...
def alibi_slopes(out: Description, /) -> None: ...
def sinusoidal(out: Description, /) -> None: ...
def register_tensor_type(tensor_type: type, storage_bytes: int, storage_offset: int, /) -> bool: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def default_executor() -> Executor: ...
def set_num_threads(count: int, /) -> None: ...
def cpu_info() -> tuple[str, str, list[str], int]: ...
def exercise(dtype: int, rounds: int, executor: Executor, /) -> float: ...
def read_through(buffer: Description, executor: Executor, /) -> int: ...
def check_config(folder: PathLike[str], /) -> None: ...
def gguf_tokenizer(path: bytes, /) -> dict[str, Any]: ...
def review_keys(known_keys: str, name: str, json: str, /) -> list[str]: ...
def known_keys() -> dict[str, tuple[str, str, str]]: ...

class ReplacingFile:
    def __init__(self, path: bytes, /) -> None: ...
    def write(self, offset: int, data: bytes, /) -> None: ...
    def commit(self) -> None: ...

class Int8Linear:
    def __init__(self, arrays: Views, /) -> None: ...
    def forward(self, arrays: Views, /) -> None: ...

class ModelInfo:
    max_length: int
    warnings: list[str]
    layers: int
    kv_heads: int
    head_dim: int
    quantization: str
    whole_embedding_width: int
    vocabulary: int
    stop_tokens: list[int]
    labels: list[str]
    has_encoder: bool

class Model:
    @staticmethod
    def load(path: bytes, dtype: int | None, quantize: int, /) -> Model: ...
    def info(self) -> ModelInfo: ...
    def cache_metadata(self) -> dict[str, str]: ...
    def logits(self, arrays: Views, /) -> None: ...
    def cache_windows(self) -> list[int]: ...
    def embed(self, arrays: Views, prompt_tokens: int = 0, /) -> None: ...
    def classify(self, arrays: Views, /) -> None: ...

# The layer and the head are those to silence. `observe` gets q, k and the options
# `scale`, `causal`, `window` and `relative_bias`.
def probe_embedding(model: Model, arrays: Views, heads: Callable[..., Any], /) -> None: ...
def probe_loss(model: Model, arrays: Views, heads: Callable[..., Any], /) -> float: ...
def probe_logits(
    model: Model,
    arrays: Views,
    heads: Callable[..., Any],
    states: Callable[..., Any],
    first_layer: int,
    whole: bool,
    /,
) -> None: ...
def probe_shares(model: Model, arrays: Views, factors: dict[int, float], /) -> float: ...
def probe_target(model: Model, arrays: Views, heads: Callable[..., Any], /) -> None: ...
def stream_losses(
    model: Model,
    ids: list[int],
    cache: KVCache,
    window: int | None,
    tolerance: float,
    report: SkipReport,
    /,
) -> list[float]: ...

class RequestOptions:
    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    logit_bias: dict[int, float]
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logprobs: int | None
    def stop_at(self, tokens: list[int], /) -> None: ...
    def constrain(self, constraint: Callable[[int | None, int, int], None], /) -> None: ...

class EngineEvent:
    request: int
    token: int | None
    cached_tokens: int
    logprobs: list[tuple[int, float]]
    # It raises the request's error, if there is one.
    def finish_reason(self) -> str | None: ...

class EngineStatus:
    running: int
    waiting: int
    cache_bytes: int
    set_aside: int
    drafted: int
    drafts_accepted: int

class Scheduler:
    def __init__(
        self,
        model: Model,
        cache: KVCache | None = None,
        report: SkipReport | None = None,
        window: int | None = None,
        tolerance: float = 0.0,
        cache_bytes: int | None = None,
        cache_dtype: int | None = None,
        max_running: int = ...,
        drafts: bool = True,
        invariant: bool = True,
    ) -> None: ...
    def submit(self, arrays: Views, options: RequestOptions, skipped: int, /) -> int: ...
    def step(self) -> list[EngineEvent]: ...
    def busy(self) -> bool: ...
    def end(self, request: int, keeps_prefix: bool) -> None: ...
    def unread_prompt(self, request: int, /) -> int: ...
    def sequences_of_requests(self) -> int: ...
    def status(self) -> EngineStatus: ...

class Trainer:
    def __init__(
        self,
        vocabulary: int,
        width: int,
        layers: int,
        heads: int,
        max_length: int,
        seed: int,
        metadata: dict[str, str],
    ) -> None: ...
    def metadata(self) -> dict[str, str]: ...
    def steps(self) -> int: ...
    def loss(self, arrays: Views, /) -> float: ...
    def step(self, arrays: Views, learning_rate: float, /) -> float: ...
    def save(self, path: bytes, /) -> None: ...
    def save_model(self, folder: bytes, /) -> None: ...
    @staticmethod
    def load(path: bytes, /) -> Trainer: ...

class Parameter:
    def read(self, values: Description, /) -> None: ...

class Layer:
    def parameters(self) -> list[Parameter]: ...
    def forward(self, arrays: Views, tape: None, /) -> None: ...

def make_layer(kind: str, options: dict[str, Any], dtype: int, /) -> Layer: ...
