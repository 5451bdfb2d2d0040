"""Attention over a cache that the caller owns: (rows, capacity, Hkv, D), or in pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard import _core
from regard._library import make_outputs
from regard._positions import rope
from regard._request import make_request
from regard._torch import gpu
from regard._torch.attention import prepare_constant_call
from regard._torch.calls import call_counts
from regard.flash_attn._translate import (
    attend,
    flash_lse,
    require_device,
    require_ranks,
    to_options,
)

_FUNCTION = "flash_attn_with_kvcache"


def attend_paged(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Tensor,
    q_offsets: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """q is (B, H, L, D), or packed with `q_offsets`. k and v are (pages, page size, Hkv, D)."""
    inputs = {"q": q, "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    pages = {"table": table, "lengths": lengths}
    if q_offsets is not None:
        pages["q_offsets"] = q_offsets
    request = make_request(function, inputs, pages, return_lse=True, **options)
    request.heads_inner = q.dim() == 4
    kind = prepare_constant_call(request)
    arrays = _core.Views(kind.describe, function, request.arrays)
    outputs = make_outputs(kind, request, (*q.shape[:-1], v.shape[-1]), arrays.dtype("q"))
    _core.attend_paged(
        arrays,
        request.scalars,
        _core.Views(kind.describe, function, outputs),
        kind.executor(),
    )
    call_counts["regard"] += 1
    return outputs["out"], outputs["lse"]


def _per_sequence(name: str, value: Tensor | int, q: Tensor, low: int, high: int) -> Tensor:
    batch = len(q)
    values = torch.full((batch,), value, device=q.device) if isinstance(value, int) else value
    if not isinstance(values, Tensor) or values.is_floating_point() or values.shape != (batch,):
        raise ValueError(f"{_FUNCTION}: {name} is {value!r}, expected {batch} integers in a tensor")
    _require_beside(q, name, values)
    if gpu.holds(values) and not isinstance(value, int):
        within = ((values >= low) & (values <= high)).all()
        torch._assert_async(within, f"{_FUNCTION}: {name} is not within {low} to {high}")
        return values.long()
    listed = [value] * batch if isinstance(value, int) else values.tolist()
    if listed and not low <= min(listed) <= max(listed) <= high:
        raise ValueError(f"{_FUNCTION}: {name} is {listed}, expected {low} to {high}")
    return values.long()


def _require_beside(q: Tensor, name: str, x: Tensor) -> None:
    if x.device != q.device:
        raise ValueError(f"{_FUNCTION}: {name} is on the device {x.device}, expected {q.device}")


def _check_new_tokens(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: object
) -> None:
    require_ranks(_FUNCTION, ("batch", "length", "heads", "head size"), k=k, v=v)
    if lengths is None:
        raise ValueError(f"{_FUNCTION}: cache_seqlens is None, expected where to write k and v")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (q.shape[0], k.shape[1], *cache.shape[2:])
        _require_beside(q, name, new)
        if cache.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{_FUNCTION}: {name}_cache can be written only in inference mode")
        if new.shape != shape or new.dtype != cache.dtype:
            raise ValueError(
                f"{_FUNCTION}: {name} is {new.dtype} {tuple(new.shape)}, "
                f"expected {cache.dtype} {shape}"
            )


def _attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor | None,
    starts: Tensor | None,
    ends: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Any]:
    """Each sequence has the keys from `starts` up to `ends` in its row of the cache."""
    if rows is None or not len(q):
        kept = (
            None
            if starts is None
            else torch.arange(k.shape[1], device=q.device) >= starts[:, None, None, None]
        )
        return attend(
            _FUNCTION,
            q,
            k[: len(q)],
            v[: len(q)],
            True,
            key_lengths=ends,
            query_offset=ends - q.shape[1],
            mask=kept,
            **options,
        )
    if gpu.holds(q):  # The host cannot read `rows`, and pages cannot be masked.
        return _attend_rows(q, k[rows], v[rows], None, starts, ends, options)
    # Gathering the rows would copy the cache.
    slopes = options["alibi_slopes"]
    if slopes is not None and slopes.dim() == 2:
        require_ranks(_FUNCTION, (str(len(q)), "heads"), alibi_slopes=slopes)
    results = []
    for index, row in enumerate(rows.tolist()):
        one = slice(index, index + 1)
        own = (
            options | {"alibi_slopes": slopes[one]}
            if slopes is not None and slopes.dim() == 2
            else options
        )
        results.append(
            _attend_rows(
                q[one],
                k[row:],
                v[row:],
                None,
                None if starts is None else starts[one],
                ends[one],
                own,
            )
        )
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache at `cache_seqlens`, which it does not advance, and attends.

    It has no gradient. A call that raises has written nothing.
    """
    require_ranks(
        _FUNCTION, ("batch", "length", "heads", "head size"), q=q, k_cache=k_cache, v_cache=v_cache
    )
    require_device(_FUNCTION, q)
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(
            f"{_FUNCTION}: v_cache has shape {tuple(v_cache.shape)}, "
            f"expected one that starts with k_cache's {tuple(k_cache.shape[:3])}"
        )
    batch, capacity, new = len(q), k_cache.shape[1], 0
    if k is not None or v is not None:
        _check_new_tokens(q, k_cache, v_cache, k, v, cache_seqlens)
        new = 0 if k is None else k.shape[1]
    elif rotary_cos is not None or rotary_sin is not None:
        raise ValueError(
            f"{_FUNCTION}: rotary_cos is given without k and v, expected new tokens to rotate"
        )
    rows = starts = None
    if block_table is not None:
        require_ranks(_FUNCTION, (str(batch), "pages"), block_table=block_table)
        if cache_batch_idx is not None or cache_leftpad is not None:
            raise ValueError(
                f"{_FUNCTION}: block_table is given with cache_batch_idx or cache_leftpad, "
                "expected it alone"
            )
        capacity *= block_table.shape[1]
    elif cache_batch_idx is not None:
        rows = _per_sequence("cache_batch_idx", cache_batch_idx, q, 0, len(k_cache) - 1)
        if gpu.holds(q) and cache_leftpad is None and capacity:
            block_table, rows = rows[:, None], None  # Each row of the cache is one page.
    elif len(k_cache) < batch:
        raise ValueError(f"{_FUNCTION}: k_cache has {len(k_cache)} rows, expected {batch} like q")
    if cache_leftpad is not None:
        starts = _per_sequence("cache_leftpad", cache_leftpad, q, 0, capacity)
    lengths = _per_sequence(
        "cache_seqlens",
        capacity if cache_seqlens is None else cache_seqlens,
        q,
        0,
        capacity - new,
    )
    options = to_options(capacity, softmax_scale, causal, window_size, softcap, alibi_slopes)

    def attend_cache(queries: Tensor) -> tuple[Tensor, Tensor]:
        if block_table is None:
            return _attend_rows(queries, k_cache, v_cache, rows, starts, lengths + new, options)
        out, lse = attend_paged(
            _FUNCTION,
            queries.transpose(1, 2),
            k_cache,
            v_cache,
            block_table,
            lengths + new,
            **options,
        )
        return out.transpose(1, 2), lse

    if k is not None and v is not None:
        positions = lengths[:, None] + torch.arange(new, device=q.device)
        if rotary_cos is not None or rotary_sin is not None:
            # Without a mask that depends on them, all queries stand where the first does.
            moving = causal or options["window"] != (None, None)
            steps = torch.arange(q.shape[1] if moving else 1, device=q.device)
            tables: dict[str, Any] = {
                "cos": rotary_cos,
                "sin": rotary_sin,
                "interleaved": bool(rotary_interleaved),
            }
            q = rope(q, (lengths[:, None] + steps)[..., None], **tables)
            k = rope(k, positions[..., None], **tables)
        attend_cache(q[:, :0])  # Checks every argument before anything is written.
        if block_table is None:
            slots = (
                (torch.arange(batch, device=q.device) if rows is None else rows)[:, None],
                positions,
            )
        else:
            size = k_cache.shape[1]
            slots = block_table.gather(1, positions // size).long(), positions % size
            # On a GPU nothing has looked at them yet, and a negative index would wrap round.
            torch._assert_async((slots[0] >= 0).all(), f"{_FUNCTION}: block_table is negative")
        k_cache[slots], v_cache[slots] = k, v
    out, lse = attend_cache(q)
    return (out, flash_lse(lse)) if return_softmax_lse else out
