"""OpenVINO, without the report to its maker that importing it would send."""

import sys
from typing import Any


def import_openvino() -> Any:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino
    import openvino.opset13

    return openvino
