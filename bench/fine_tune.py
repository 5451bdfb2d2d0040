"""Fine-tunes distilgpt2 on stock attention and on Regard: the losses, step time and peak memory."""

import json
import resource
import subprocess
import sys
import time

MODEL = "distilbert/distilgpt2"


def train(implementation: str, dropout: bool, steps: int, length: int) -> dict[str, object]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import regard.transformers  # noqa: F401
    from regard._model.demo import demo_text

    tokens = AutoTokenizer.from_pretrained(MODEL)(demo_text(), return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=implementation)
    model.train(dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses, seconds = [], []
    for step in range(steps):
        batch = tokens.roll(-40 * step)[:, :length]
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"losses": losses, "seconds": min(seconds), "megabytes": peak}


def in_new_process(*arguments: object) -> dict:
    """Peak memory belongs to a whole process."""
    command = [sys.executable, __file__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    stock, ours = (in_new_process(name, False, 20, 80)["losses"] for name in ("sdpa", "regard"))
    difference = max(abs(a - b) for a, b in zip(stock, ours, strict=True))
    print(f"20 steps without dropout: the losses differ by at most {difference:.1e}")
    for name in ("sdpa", "regard"):
        result = in_new_process(name, True, 4, 1024)
        cost = "{seconds:.2f} s, {megabytes:.0f} MB".format_map(result)
        print(f"{name}, 1,024 tokens, dropout: {cost}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(train(*json.loads(sys.argv[1]))))
    else:
        main()
