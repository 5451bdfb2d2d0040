"""Peak memory beyond the inputs, outputs and gradients, for one long causal head with D = 64."""

import subprocess
import sys

import ml_dtypes  # noqa: F401
import numpy as np

import regard
from regard._bench.memory import megabytes


def extra_megabytes(training: bool, dtype: str) -> float:
    x = np.full((65536 if training else 131072, 64), 1, dtype)
    before = megabytes()
    if training:
        options = {"causal": True, "dropout": 0.1, "seed": 0}
        out, state = regard.attention(x, x, x, return_state=True, **options)
        regard.attention_backward(x, x, x, out, state, x, **options)
    else:
        regard.attention(x, x, x, causal=True)
    return megabytes() - before - (4 if training else 1) * x.nbytes / 1e6


if __name__ == "__main__":
    if len(sys.argv) > 1:
        mode, dtype = sys.argv[1:]
        print(f"{mode} {dtype}: {extra_megabytes(mode == 'training', dtype):.1f} MB")
    else:
        for case in (("forward", "float32"), ("training", "float32"), ("training", "bfloat16")):
            # Peak memory belongs to a whole process.
            subprocess.run([sys.executable, __file__, *case], check=True)
