"""Many requests at once, a shared prefix, and drafts, on SmolLM2 in int8: serving.py [NAME ...]"""

import sys
import time
import timeit

import numpy as np

import regard
from regard import _arrays, _core
from regard._bench.quantised.files import SMOLLM2, gguf_of
from regard._bench.timing import race
from regard._model.controls import Controls
from regard._model.demo import demo_text
from regard._model.engine import Engine

MODEL = regard.Model.load(SMOLLM2, quantize="int8")
TEXT = MODEL.encode(demo_text() * 8)
STEPS = 64


def started(model, prompts, **settings):
    """An engine without drafts, in which all have their first token."""
    scheduler = _core.Scheduler(model._model, drafts=False, **settings)
    options = _core.RequestOptions()
    options.stop_at([])
    waiting = {scheduler.submit(_arrays.views(prompt=np.array(x)), options, 0) for x in prompts}
    while waiting:
        waiting -= {event.request for event in scheduler.step()}
    return scheduler


def own_rate(prompts):
    scheduler = started(MODEL, prompts)
    start = time.perf_counter()
    return sum(len(scheduler.step()) for _ in range(STEPS)) / (time.perf_counter() - start)


def llama_rate(prompts, flash_attn, unified):
    import llama_cpp
    from llama_cpp import _internals, _logger

    _logger.set_verbose(False)
    path, count, length = str(gguf_of("smollm2", "Q8_0")), len(prompts), len(prompts[0])
    model = _internals.LlamaModel(
        path_model=path, params=llama_cpp.llama_model_default_params(), verbose=False
    )
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_seq_max = count * (length + 2 * STEPS), count
    options.n_threads = options.n_threads_batch = regard.cpu_info().threads
    options.flash_attn_type, options.kv_unified = int(flash_attn), unified
    context = _internals.LlamaContext(model=model, params=options, verbose=False)
    held = _internals.LlamaBatch(n_tokens=max(count, length), embd=0, n_seq_max=1, verbose=False)

    def decode(entries):
        """Of (sequence, position, token, whether its logits are wanted)."""
        batch = held.batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.seq_id[at][0], batch.pos[at], batch.token[at], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        context.decode(held)
        rows = (context.get_logits_ith(at) for at, entry in enumerate(entries) if entry[3])
        return [int(np.ctypeslib.as_array(x, (MODEL.info.vocabulary,)).argmax()) for x in rows]

    last = [
        decode([(number, at, token, at == length - 1) for at, token in enumerate(prompt)])[0]
        for number, prompt in enumerate(prompts)
    ]
    start = time.perf_counter()
    for step in range(STEPS):
        last = decode([(number, length + step, token, True) for number, token in enumerate(last)])
    return count * STEPS / (time.perf_counter() - start)


def batch():
    for length in (32, 128):
        prompts = [TEXT[37 * at :][:length] for at in range(16)]
        rates = {"alone": [], "16": [], "llama.cpp": []}
        for settings in np.ndindex(2, 2):
            rates["alone"].append(own_rate(prompts[:1]))
            rates["16"].append(own_rate(prompts))
            time.sleep(0.1)
            rates["llama.cpp"].append(llama_rate(prompts, *map(bool, settings)))
            time.sleep(0.1)
        shown = (
            f"{name} {max(x):.0f} (least {min(x):.0f}), {max(rates['16']) / max(x):.2f}×"
            for name, x in rates.items()
        )
        print(f"Tokens a second after {length}", *shown, sep=" | ", flush=True)


def invariance():
    """Two engines take their steps in turn."""
    for quantize, count, length in (
        ("int8", 16, 128),
        ("int8", 1, 128),
        ("int8", 1, 6000),
        (None, 1, 6000),
    ):
        model = regard.Model.load(SMOLLM2, quantize=quantize)
        prompts = [TEXT[37 * at :][:length] for at in range(count)]
        engines = [started(model, prompts, invariant=each) for each in (True, False)]
        times = np.median(
            [[timeit.timeit(x.step, number=1) for x in engines] for _ in range(STEPS)], 0
        )
        print(
            f"{quantize or 'exact'}, {count} after {length} | {1 - times[1] / times[0]:.1%} slower",
            flush=True,
        )


def prefix():
    def first_token(engine, prompt):
        start = time.perf_counter()
        engine.submit(prompt, Controls(max_tokens=1))
        while engine.replies:
            engine.step()
        return time.perf_counter() - start

    times = []
    for _ in range(5):
        engine = Engine(MODEL._model, MODEL._tokens)
        times.append([first_token(engine, TEXT[:2000] + TEXT[at:][:32]) for at in (100, 200)])
    cold, warm = np.min(times, 0)
    print(f"2,000 shared tokens and 32 more | {cold:.3f} s | {warm:.3f} s, {cold / warm:.1f}×")


def drafts():
    passage = MODEL.decode(TEXT[:150])
    cases = {
        "copying": (f"Text:\n{passage}\n\nThe same text again:\n{passage[:40]}", {"chat": False}),
        "an answer": ("Why does the sea have tides?", {}),
        "a sampled story": ("Tell a story about a ferry.", {"temperature": 0.8, "seed": 1}),
        "a sampled summary": (f"Summarise this.\n\n{passage}", {"temperature": 0.8, "seed": 1}),
    }
    for name, (prompt, options) in cases.items():

        def run(drafts, prompt=prompt, options=options):
            generation = MODEL._generation(prompt, max_tokens=128, drafts=drafts, **options)
            return generation.complete().ids, generation._engine.scheduler.status()

        (ids, status), (plain, _) = run(True), run(False)
        assert ids == plain
        times = race({"with": lambda: run(True), "without": lambda: run(False)}, 10)
        print(
            f"{name}, {len(ids)} tokens | {status.drafts_accepted} of {status.drafted} guesses | "
            f"{times['without'].seconds / times['with'].seconds:.2f}×",
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["batch", "invariance", "prefix", "drafts"]:
        globals()[name]()
