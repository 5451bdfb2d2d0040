"""Whole models on Regard beside stock Transformers: the best time, and the peak memory.

Times come from one process in which the two take turns, and memory from a process for each.
"""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import regard.transformers
from regard._bench.memory import megabytes
from regard._bench.timing import race

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model, the batch, the length, and whether to time a step of generation after that length.
CASES = [
    ("google-bert/bert-base-uncased", 2, 16, False),
    ("google-bert/bert-base-uncased", 4, 512, False),
    ("google-t5/t5-small", 2, 16, False),
    ("google-t5/t5-small", 2, 2048, False),
    ("google/vit-base-patch16-224", 2, 197, False),
    ("openai/whisper-tiny", 1, 1500, False),
    ("openai-community/gpt2", 2, 16, False),
    ("openai-community/gpt2", 2, 1024, False),
    ("openai-community/gpt2", 1, 16, True),
    (SMOLLM, 2, 16, False),
    (SMOLLM, 2, 2048, False),
    (SMOLLM, 1, 16, True),
    (SMOLLM, 1, 8000, True),
]


def generation_step(model, length, cache):
    """After `length` tokens of made-up context: the time does not depend on their values."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    states = torch.randn(1, heads, length, config.hidden_size // config.num_attention_heads)
    for layer in range(config.num_hidden_layers):
        cache.update(states, states, layer)

    def step():
        model(torch.ones(1, 1, dtype=torch.int64), cache=cache)
        cache.crop(-1)

    return step


@functools.lru_cache(maxsize=1)
def weights(auto, name):
    """Shared by the contestants, since where they lie moves a time by several percent."""
    model = auto.from_pretrained(name, dtype=torch.float32)
    return copy.deepcopy(model).state_dict()  # A copy, so that all of it is resident.


def prepare(case, contestant):
    name, batch, length, generates = case
    auto = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    implementation = None if contestant == "stock" else "regard"
    model = auto.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation)
    model.load_state_dict(weights(auto, name), assign=True)
    if generates:
        own = contestant == "regard with Cache"
        return generation_step(
            model, length, regard.transformers.Cache() if own else transformers.DynamicCache()
        )
    if "vit" in name:
        return lambda: model(torch.ones(batch, 3, 224, 224))
    if "whisper" in name:
        return lambda: model.encoder(torch.ones(batch, 80, 2 * length))
    model.config.use_cache = False
    ids = torch.ones(batch, length, dtype=torch.int64)
    kept = torch.arange(length) < torch.linspace(length, length * 3 // 4, batch)[:, None]
    return lambda: (model.encoder if "t5" in name else model)(ids, attention_mask=kept)


def peak_memory(case, contestant):
    """Of the whole process, from after the model is loaded."""
    call = prepare(case, contestant)
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3 if case[3] else 1):
        call()
    return round(megabytes("VmHWM"))


torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if sys.argv[1:2] == ["--memory-of"]:
    print(peak_memory(CASES[int(sys.argv[2])], sys.argv[3]))
    sys.exit()
for number in map(int, sys.argv[1:] or range(len(CASES))):
    case = CASES[number]
    contestants = ["stock", "regard", *(["regard with Cache"] if case[3] else [])]
    timings = race({each: prepare(case, each) for each in contestants}, 5)
    print(*case)
    for each, timing in timings.items():
        command = [sys.executable, __file__, "--memory-of", str(number), each]
        memory = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        ratio = timings["stock"].seconds / timing.seconds
        time = f"{timing.seconds * 1e3:.1f} ms +{timing.spread:.0%}"
        print(f"  {each}: {time}, {ratio:.2f}×, {memory} MB", flush=True)
