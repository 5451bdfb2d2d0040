"""Draws the README's chart: regard bench prefill --json | python bench/chart.py chart.png"""

import json
import sys

import matplotlib.pyplot as plt
import numpy as np

NAMES = {
    "pytorch": "PyTorch",
    "flex": "FlexAttention",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
COLOURS = ["#8cc5e8", "#0072b2", "#e69f00", "#f0d9a0", "#009e73", "#a0a0a0"]

report = json.load(sys.stdin)
rows = [row for row in report["results"] if row["workload"]["group"] == "prefill"]
speeds = {
    "Regard in int8": [row["speed"] / row["peers"]["int8 precision"]["ratio"] for row in rows],
    "Regard": [row["speed"] for row in rows],
} | {
    name: [row["speed"] / (row["peers"][peer]["ratio"] or np.nan) for row in rows]
    for peer, name in NAMES.items()
    if peer in rows[0]["peers"]
}
figure, axis = plt.subplots(figsize=(9, 3.2), layout="constrained")
for place, ((name, values), colour) in enumerate(zip(speeds.items(), COLOURS, strict=False)):
    axis.bar(np.arange(len(rows)) + (place - 2.5) * 0.14, values, 0.14, label=name, color=colour)
axis.set_xticks(range(len(rows)), [row["workload"]["name"] for row in rows])
axis.set(
    ylabel="GFLOP/s",
    title=f"Forward in {report['dtype']}, {report['threads']} threads of {report['cpu']}",
)
axis.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside lower center", ncols=len(speeds), frameon=False)
figure.savefig(sys.argv[1], dpi=100)
