"""all-MiniLM-L6-v2 beside ONNX Runtime and OpenVINO. Tokenizing is timed on every side."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import regard
from regard._bench.openvino import import_openvino
from regard._bench.quantised.files import kept
from regard._bench.quantised.rows import Contest, Row, attempt
from regard._bench.timing import race
from regard._model.demo import demo_text

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_Run = Callable[[dict[str, NDArray[np.int64]]], NDArray[np.float32]]
_Embed = Callable[[list[str]], NDArray[np.float32]]


def _texts() -> dict[str, list[str]]:
    prose = " ".join([demo_text(), *(topics[x] for x in ("execmodel", "objects", "specialnames"))])
    words = re.findall(r"[\w'.,]+", prose)
    starts = [0, *itertools.accumulate(np.random.default_rng(0).integers(60, 180, 64))]
    return {
        "one query": ["When is high water at the island tomorrow?"],
        "sentences": re.split(r"(?<=\.) ", " ".join(words))[:256],
        "passages": [" ".join(words[a:b]) for a, b in itertools.pairwise(starts)],
    }


def _original() -> str:
    import huggingface_hub

    return str(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _onnx_runtime(weights: str) -> _Run:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def fuse(path: Path) -> None:
        optimize_model(_original(), "bert", 12, 384).save_model_to_file(str(path))

    logging.disable(logging.WARNING)
    path = fused = kept("minilm/float32.onnx", fuse)
    if weights == "int8":
        # This is as fast as its default, and far more accurate.
        quantise = functools.partial(
            quantize_dynamic,
            fused,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        path = kept("minilm/int8.onnx", quantise)
    logging.disable(logging.NOTSET)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = regard.cpu_info().threads
    # Its threads would otherwise spin on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(weights: str) -> _Run:
    """Against int8 it chooses its own precision, which is bfloat16 where the CPU has that."""
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": regard.cpu_info().threads}
    if weights == "float32":
        options["INFERENCE_PRECISION_HINT"] = "f32"
    request = (
        import_openvino().Core().compile_model(_original(), "CPU", options).create_infer_request()
    )
    return lambda inputs: request.infer(inputs, share_outputs=True)[0]


def _peer(make: Callable[[str], _Run], weights: str, folder: Path) -> _Embed:
    """Texts go by their number of tokens, in batches of 32."""
    from tokenizers import Tokenizer

    run = make(weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> NDArray[np.float32]:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda at: len(encoded[at]))
        vectors = np.empty((len(texts), 384), np.float32)
        for first in range(0, len(texts), 32):
            batch = order[first : first + 32]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, at in zip(ids, batch, strict=True):
                row[: len(encoded[at])] = encoded[at]
            mask = (ids != 0).astype(np.int64)
            states = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
            vectors[batch] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    return embed


def measure_embedder(contest: Contest, seconds: float) -> Iterator[Row]:
    plain = regard.Model.load(_MODEL)
    model = plain if contest.weights == "float32" else regard.Model.load(_MODEL, quantize="int8")
    peers = {
        name: attempt(functools.partial(_peer, make, contest.weights, plain._folder.path))
        for name, make in (("onnxruntime", _onnx_runtime), ("openvino", _openvino))
    }
    ready: dict[str, _Embed] = {"regard": model.embed}
    ready |= {name: peer for name, peer in peers.items() if not isinstance(peer, str)}
    failures = {name: peer for name, peer in peers.items() if isinstance(peer, str)}
    cosines = dict.fromkeys(ready, 1.0)
    for measure, texts in _texts().items():
        exact = plain.embed(texts)
        for name, embed in ready.items():
            cosines[name] = min(cosines[name], float((embed(texts) * exact).sum(1).min()))
        timings = race({name: functools.partial(x, texts) for name, x in ready.items()}, seconds)
        rates = {name: len(texts) / timing.seconds for name, timing in timings.items()}
        own = rates.pop("regard")
        yield Row(
            contest.group,
            contest.weights,
            measure,
            "texts/s",
            own,
            {**rates, **failures},
            timings["regard"].spread,
        )
    own = cosines.pop("regard")
    yield Row(contest.group, contest.weights, "least cosine", "", own, {**cosines, **failures})
