"""Weights in files beside a model, which the runtime cannot find once it gets that as bytes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FOLDER = "session.model_external_initializers_file_folder_path"


def _locations(graph: Any) -> Iterator[Any]:
    attributes = [each for node in graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        yield from (entry for entry in tensor.external_data if entry.key == "location")
    for each in attributes:
        yield from _locations(each.g)


@contextlib.contextmanager
def files_beside(model: Any, path: Path, options: Any) -> Iterator[None]:
    """Names the folder in `options` for a while. Left there, it would serve the next model too."""
    locations = list(_locations(model.graph))
    if not locations:
        yield
        return
    folder, real_folder = path.absolute().parent, path.resolve().parent
    # In the Hugging Face cache, the model and its weights are links into one other folder.
    files = [(folder / each.value).resolve() for each in locations]
    if all(file.is_relative_to(real_folder) for file in files):
        folder = real_folder
        for location, file in zip(locations, files, strict=True):
            location.value = str(file.relative_to(folder))
    options.add_session_config_entry(_FOLDER, str(folder))
    try:
        yield
    finally:
        options.add_session_config_entry(_FOLDER, "")
