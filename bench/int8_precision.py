"""What precision="int8" does to SmolLM2-135M on 8,192 tokens of the Python language reference."""

from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

import regard

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def divergence(exact, other) -> float:
    """Of the next token's distribution, as a mean over the positions."""
    parts = zip(*(torch.as_tensor(each).split(256) for each in (exact, other)), strict=True)
    logs = ((p.log_softmax(-1), q.log_softmax(-1)) for p, q in parts)
    return sum(float((p.exp() * (p - q)).sum()) for p, q in logs) / len(exact)


def attention_alone(ids: list[int], exact) -> None:
    cosines = []

    def attend(_module, q, k, v, _mask, **_):
        out, plain = (
            regard.attention(q, k, v, causal=True, precision=each) for each in ("int8", "exact")
        )
        cosines.append(
            torch.cosine_similarity(out[0].flatten(1).double(), plain[0].flatten(1).double())
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("rounded", attend)
    model = AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation="rounded", dtype=torch.float32
    )
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    heads = torch.stack(cosines)
    print(
        f"Cosine: mean {heads.mean():.5f}, least layer {heads.mean(1).min():.5f},",
        f"least head {heads.min():.5f}",
    )
    print(f"KL divergence with float32 weights: {divergence(exact, logits):.5f}")


def main() -> None:
    model = regard.Model.load(NAME)
    ids = model.encode(" ".join(topics["specialnames"].split()))[: model.info.max_length]
    exact = np.asarray(model.logits(ids))
    attention_alone(ids, exact)
    logits = regard.Model.load(NAME, quantize="int8").logits(ids)
    print(f"KL divergence with int8 weights: {divergence(exact, logits):.5f}")


if __name__ == "__main__":
    main()
