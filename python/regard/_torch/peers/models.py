"""The same tasks on PyTorch, Transformers and sentence-transformers, each in its usual fast way."""

from pathlib import Path
from typing import Any

import torch

from regard._bench.tasks import Call, Task


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _linear(_task: Task, dtype: torch.dtype, x: Any, weight: Any) -> Call:
    x, weight = (torch.tensor(each, dtype=dtype) for each in (x, weight))
    bias = torch.zeros(len(weight), dtype=dtype)
    return lambda: torch.nn.functional.linear(x, weight, bias)


def _embed(task: Task, dtype: torch.dtype, texts: list[str]) -> Call:
    _transformers()
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(task.model, device="cpu", model_kwargs={"dtype": dtype})
    return lambda: model.encode(texts, show_progress_bar=False)


def _generate(task: Task, dtype: torch.dtype, text: str, tokens: int) -> Call:
    tokenizer = _transformers().AutoTokenizer.from_pretrained(task.model)
    model = _transformers().AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype)

    def call() -> Any:
        inputs = tokenizer(text, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])

    return call


def _train(_task: Task, _dtype: torch.dtype, folder: Path, ids: Any) -> Call:
    model = _transformers().AutoModelForCausalLM.from_pretrained(folder).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = torch.from_numpy(ids)

    def call() -> float:
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return call


def prepare_peer(task: Task, dtype: str, inputs: tuple[Any, ...]) -> Call:
    kinds: dict[str, Any] = {"linear": _linear, "embed": _embed, "train": _train}
    call: Call = kinds.get(task.kind, _generate)(task, getattr(torch, dtype), *inputs)
    return call
