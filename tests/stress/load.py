"""64 clients on one server, of which some leave early or send nonsense: load.py [SECONDS]

It fails on a 5xx, a reply that differs from the first to the same request, a sequence that stays in
the cache, or memory that keeps growing.
"""

import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter

import httpx

from regard._model.demo import demo_text

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = demo_text().split()
SCHEMA = {"properties": {"tide": {"enum": ["high", "low"]}}, "required": ["tide"], "type": "object"}


def make_request(number):
    """The same number gives the same request."""
    draw = random.Random(number)

    def words(most):
        return " ".join(WORDS[draw.randrange(len(WORDS) - most) :][: draw.randint(1, most)])

    if (kind := draw.random()) < 0.1:
        return "embeddings", {"model": EMBEDDER, "input": [words(60) for _ in range(4)]}
    if kind < 0.15:
        return "rerank", {"model": RANKER, "query": words(8), "documents": [words(60), words(60)]}
    body = {
        "model": CHAT,
        "max_tokens": draw.randint(1, 100),
        "temperature": draw.choice([0, 0.8]),
        "seed": number,
        "n": draw.choice([1, 1, 1, 3]),
        "stop": draw.choice([None, "."]),
        "stream": draw.random() < 0.5,
    }
    if draw.random() < 0.15:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    if kind < 0.35:
        return "completions", body | {"prompt": words(100), "logprobs": draw.choice([None, 3])}
    system = {"role": "system", "content": " ".join(WORDS[: draw.choice([5, 100, 300])])}
    return "chat/completions", body | {"messages": [system, {"role": "user", "content": words(60)}]}


def spoil(draw, body):
    text = json.dumps(body)
    wrong = draw.choice([None, -1, 1e99, "", [], {}, [[]], "\ud800", "a " * 20000])
    return draw.choice(
        [text[: draw.randrange(len(text))], json.dumps(body | {draw.choice([*body]): wrong})]
    )


def gist(response, body):
    """What must not depend on the load."""
    if not body.get("stream"):
        whole = response.json()
        return hash(str(whole.get("choices") or whole.get("data") or whole["results"]))
    *events, last = re.findall("data: (.*)", response.text)
    assert last == "[DONE]", last
    texts = [""] * body["n"]
    for (choice,) in (json.loads(event)["choices"] for event in events):
        texts[choice["index"]] += choice.get("text", choice.get("delta", {}).get("content", ""))
    return hash(tuple(texts))


async def be_client(http, draw, end, counts, seen):
    while time.monotonic() < end:
        number = draw.randrange(1500)
        route, body = make_request(number)
        is_spoilt, leaves = draw.random() < 0.15, draw.random() < 0.2
        content = spoil(draw, body) if is_spoilt else json.dumps(body)
        leaves |= '"max_tokens": null' in content  # It may run to the end of the window.
        try:
            async with asyncio.timeout(draw.expovariate(1 / 5) if leaves else None):
                response = await http.post(f"/v1/{route}", content=content)
        except TimeoutError:
            counts["left"] += 1
            continue
        except httpx.ReadTimeout as error:
            raise AssertionError(f"no answer to {content:.500}") from error
        counts[response.status_code] += 1
        assert response.status_code < (500 if is_spoilt else 300), response.text
        if not is_spoilt:
            counts["repeats"] += number in seen
            assert seen.setdefault(number, gist(response, body)) == gist(response, body), body


async def metric(http, name):
    text = (await http.get("/metrics")).text
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", text, re.MULTILINE)))


async def load(url, seconds):
    counts, seen, megabytes = Counter(), {}, []
    async with httpx.AsyncClient(
        base_url=url,
        headers={"content-type": "application/json"},
        timeout=600,
        limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
        trust_env=False,
    ) as http:
        end = time.monotonic() + seconds
        clients = [be_client(http, random.Random(at), end, counts, seen) for at in range(64)]

        async def watch():
            for _ in range(15):
                await asyncio.sleep(seconds / 15)
                megabytes.append(await metric(http, "process_resident_memory_bytes") / 1e6)
                print(f"{megabytes[-1]:.0f} MB, {dict(counts)}", flush=True)

        await asyncio.gather(*clients, watch())
        await asyncio.sleep(5)
        for name in ("generated_tokens", "cached_tokens", "requests_set_aside"):
            print(name, await metric(http, f"regard_{name}_total"))
        for name in ("cache_sequences", "requests_running", "requests_waiting"):
            assert await metric(http, f"regard_{name}") == 0, name
        assert await metric(http, "regard_cache_bytes") <= 256 << 20
        assert 'status="5' not in (await http.get("/metrics")).text
    assert max(megabytes[10:]) < 1.03 * max(megabytes[:10])


def main(seconds=1800):
    flags = ["--port", "0", "--quantize", "int8", "--cache-mb", "256"]
    command = [sys.executable, "-m", "regard", "serve", CHAT, EMBEDDER, RANKER, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            asyncio.run(load(line.split()[-1].removesuffix("/v1"), float(seconds)))
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.stderr.read(), server.wait()) == ("", 0)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
