"""/v1/embeddings and /v1/rerank."""

import asyncio
import base64
import itertools
from typing import Any

import numpy as np

from regard._scalars import text
from regard._serve.batcher import Rows, Text
from regard._serve.errors import ApiError, refusing
from regard._serve.protocol import EmbeddingRequest, RerankRequest, listed
from regard._serve.served import Served


def _usage(texts: list[Text]) -> dict[str, int]:
    count = sum(len(each.ids) for each in texts)
    return {"prompt_tokens": count, "total_tokens": count}


def _to_embed(served: Served, request: EmbeddingRequest) -> list[Text]:
    inputs, most = listed(request.input), served.model.info.embedding_length
    if isinstance(inputs[0], str):
        with refusing("input"):
            texts = [text("input", f"text {at}", each) for at, each in enumerate(inputs)]
            encoded, cut = served.model._embedder.encode(texts, None)
    else:
        cut = [at for at, ids in enumerate(inputs) if len(ids) > most]
        encoded = [ids[:most] for ids in inputs]
    if cut and not request.truncate:
        message = f"input {cut[0]} has more than the model's {most} tokens: cut it, or set truncate"
        raise ApiError(400, message, "input", "context_length_exceeded")
    return [Text(served.check_ids(ids, "input"), []) for ids in encoded]


def _vectors(rows: Rows, request: EmbeddingRequest) -> list[Any]:
    if request.dimensions not in (None, rows.shape[1]):  # Each keeps its length.
        kept = rows[:, : request.dimensions]
        whole, part = (np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, kept))
        rows = kept * (whole / np.maximum(part, 1e-12))
    if request.encoding_format == "float":
        return list(rows.tolist())
    return [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]


async def embed(served: Served, request: EmbeddingRequest) -> dict[str, Any]:
    info = served.model.info
    served.require(not info.labels, "embed, since it is a classifier")
    if (request.dimensions or 0) > info.embedding_width:
        raise ApiError(400, f"dimensions must be at most {info.embedding_width}", "dimensions")
    texts = await asyncio.to_thread(_to_embed, served, request)
    with refusing("model"):
        rows = await served.batcher.rows(texts)
    vectors = _vectors(rows[:, : info.embedding_width], request)
    data = [{"object": "embedding", "index": at, "embedding": x} for at, x in enumerate(vectors)]
    return {"object": "list", "model": served.name, "data": data, "usage": _usage(texts)}


def _to_rank(served: Served, query: str, documents: list[str]) -> list[Text]:
    with refusing():
        text("rerank", "query", query)
        pairs = [(query, text("rerank", f"document {at}", x)) for at, x in enumerate(documents)]
        encoded, types, _ = served.model._pairs.encode(pairs)
    kinds = iter(types)
    return [
        Text(served.check_ids(ids, "documents"), list(itertools.islice(kinds, len(ids))))
        for ids in encoded
    ]


async def rerank(served: Served, request: RerankRequest) -> dict[str, Any]:
    served.require(len(served.model.info.labels) == 1, "rerank, since it is no cross-encoder")
    documents = [each if isinstance(each, str) else each.text for each in request.documents]
    texts = await asyncio.to_thread(_to_rank, served, request.query, documents)
    logits = (await served.batcher.rows(texts))[:, 0].astype(np.float64)
    scores = np.exp(-np.logaddexp(0, -logits))
    results = [
        {"index": at, "relevance_score": float(scores[at])}
        | ({"document": {"text": documents[at]}} if request.return_documents else {})
        for at in np.argsort(-logits, kind="stable")[: request.top_n].tolist()
    ]
    return {"model": served.name, "results": results, "usage": _usage(texts)}
