"""Embeds a corpus with Dask: dask_corpus.py MODEL 'texts/*.txt' OUT_FOLDER

Each worker gets the model as a pickle of its name, revision and options, and loads it for itself.
With a `dask.distributed` client, the same code runs on a cluster.
"""

import sys
from pathlib import Path

import dask
import dask.bag
import numpy as np

import regard


def embed_part(model, lines, path):
    vectors = model.embed([line.strip() for line in lines if line.strip()])
    np.save(path, vectors)
    return len(vectors)


if __name__ == "__main__":
    name, files, out = sys.argv[1:]
    Path(out).mkdir(parents=True, exist_ok=True)
    model = dask.delayed(regard.Model.load(name))
    parts = dask.bag.read_text(files, blocksize="16MB").to_delayed()
    tasks = [dask.delayed(embed_part)(model, x, f"{out}/{at:05}.npy") for at, x in enumerate(parts)]
    print(f"Embedded {sum(dask.compute(*tasks, scheduler='processes', num_workers=2)):,} texts.")
