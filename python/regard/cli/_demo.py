"""`regard demo`: a pretrained model on Regard's kernel, beside the stock one."""

import importlib.resources
import importlib.util
from typing import Any

from rich.console import Console

import regard
from regard._bench.timing import race

_MODEL = "openai-community/gpt2"
_TOKENS = 1024


def demo_text() -> str:
    return importlib.resources.files("regard.cli").joinpath("demo.txt").read_text("utf-8")


def _load() -> tuple[Any, Any, Any]:
    """The token ids, the stock model, and the same model on Regard."""
    import transformers

    importlib.import_module("regard.transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
        stock = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
        ours = transformers.AutoModelForCausalLM.from_pretrained(
            _MODEL, attn_implementation="regard"
        )
    except OSError as error:
        raise OSError(
            f"cannot load {_MODEL} from the Hugging Face Hub or its cache: {error}"
        ) from None
    return tokenizer(demo_text(), return_tensors="pt").input_ids[:, :_TOKENS], stock, ours


def demo() -> None:
    """Run GPT-2 through Transformers on Regard's kernel, and compare it with the stock model."""
    cpu = regard.cpu_info()
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ValueError("the demo needs torch and transformers: pip install torch transformers")
    status = Console(stderr=True)
    with status.status(f"Loading {_MODEL} (550 MB to download the first time)"):
        import torch

        from regard.torch import call_counts, scaled_dot_product_attention

        ids, stock, ours = _load()

    status.print("Timing both models...", style="dim")
    with torch.inference_mode():
        before = call_counts()["regard"]
        logits = ours(ids).logits
        calls = call_counts()["regard"] - before
        expected = stock(ids).logits
        whole = race({"stock": lambda: stock(ids), "regard": lambda: ours(ids)}, seconds=0)

        config = stock.config
        q, k, v = torch.randn(3, 1, config.n_head, ids.shape[1], config.n_embd // config.n_head)
        stock_attention = torch.nn.functional.scaled_dot_product_attention
        alone = race(
            {
                "stock": lambda: stock_attention(q, k, v, is_causal=True),
                "regard": lambda: scaled_dot_product_attention(q, k, v, is_causal=True),
            },
            seconds=2,
        )

    print(f"Model            {_MODEL} on {ids.shape[1]:,} tokens, float32")
    print(f"Path             {cpu.isa} on {cpu.name}, {torch.get_num_threads()} threads")
    print(f"Kernel calls     {calls}, for {config.n_layer} layers")
    print(
        f"Logits           differ from stock by at most {(logits - expected).abs().max():.1e}, "
        f"in values up to {expected.abs().max():.0f}"
    )
    for title, timings in (("Whole model", whole), ("One attention", alone)):
        theirs, own = timings["stock"].seconds, timings["regard"].seconds
        times = f"stock {theirs * 1e3:,.1f} ms, Regard {own * 1e3:,.1f} ms"
        print(f"{title:<17}{times} ({theirs / own:.2f}×)")
