"""ONNX Runtime, with attention on Regard's kernels. docs/onnx.md describes it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from regard import _core
from regard.onnx._external_data import files_beside
from regard.onnx._rewriting import rewrite

__all__ = ["session"]

_REGISTERED = "regard.registered"


def _register(options: Any) -> None:
    """The runtime refuses options that have an operator twice, and they may serve many sessions."""
    try:
        options.get_session_config_entry(_REGISTERED)
    except RuntimeError:
        options.register_custom_ops_library(
            str(Path(_core.__file__).with_name("libregard_onnx.so"))
        )
        options.add_session_config_entry(_REGISTERED, "1")


def session(
    path: str | os.PathLike[str] | bytes,
    sess_options: Any = None,
    providers: Any = None,
    **kwargs: Any,
) -> Any:
    """An `onnxruntime.InferenceSession` whose attention runs on Regard, on the session's threads.

    It takes that class's arguments, and changes no file. The session's `replaced` lists the nodes
    that Regard has taken over, and `left_alone` gives the reason for each other one that may be
    attention.
    """
    try:
        model = (
            onnx.load_from_string(path)
            if isinstance(path, bytes)
            else onnx.load(path, format="protobuf", load_external_data=False)
        )
    except DecodeError as error:
        raise ValueError("regard.onnx.session: the file is not an ONNX model") from error
    options = sess_options or onnxruntime.SessionOptions()
    replaced, left_alone = rewrite(model, options.intra_op_num_threads)
    _register(options)
    has_files = replaced and not isinstance(path, bytes)
    with (
        files_beside(model, Path(os.fsdecode(path)), options)
        if has_files
        else contextlib.nullcontext()
    ):
        source = model.SerializeToString() if replaced else path
        made = onnxruntime.InferenceSession(
            source, options, providers or ["CPUExecutionProvider"], **kwargs
        )
    made.replaced, made.left_alone = replaced, left_alone
    return made
