"""OpenAI's own client against a server process."""

import base64
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import KEY, NO_STOP, Server

import regard
from helpers import refusal

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

ASKED = [{"role": "user", "content": "When is high water?"}]
ENDLESS = {"model": "chat", "prompt": "a", "max_tokens": 2000, "n": 128} | NO_STOP


class Height(pydantic.BaseModel):
    unit: Literal["m", "ft"]


class Tide(pydantic.BaseModel):
    place: Literal["Brest", "Cádiz"]
    rising: bool
    height: Height


TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    openai.pydantic_function_tool(Tide, name="tide"),
]


def chat(client, **options):
    usual = {"model": "chat", "messages": ASKED, "max_tokens": 24, "temperature": 0}
    return client.chat.completions.create(**usual | options)


def test_a_chat_gives_what_generate_does_whole_and_streamed(client, chat_model):
    expected = chat_model.generate(ASKED, 24, details=True, logprobs=2)
    answer = chat(client, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        24,
    )
    entries = choice.logprobs.content
    assert [x.logprob for x in entries] == expected.logprobs
    assert [x.top_logprobs[1].logprob for x in entries] == [
        min(x.values()) for x in expected.top_logprobs
    ]
    assert bytes(b for x in entries for b in x.bytes).decode(errors="replace") == expected.text
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


@pytest.mark.parametrize(
    "control",
    [
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {70: 6}},
        {"stop": ["e", "a"]},
    ],
    ids=lambda control: next(iter(control)),
)
def test_each_control_does_what_it_does_in_generate(client, chat_model, control):
    answer = chat(client, max_tokens=60, temperature=0.8, seed=5, extra_body=control)
    expected = chat_model.generate(ASKED, 60, 0.8, seed=5, **control)
    assert (
        answer.choices[0].message.content == expected != chat_model.generate(ASKED, 60, 0.8, seed=5)
    )


def test_choices_count_their_seeds_up_and_stream_side_by_side(client, chat_model):
    expected = [chat_model.generate(ASKED, 24, 1.0, seed=7 + at) for at in range(3)]
    assert [x.message.content for x in chat(client, n=3, seed=7, temperature=1).choices] == expected
    options = {"model": "chat", "messages": ASKED, "max_completion_tokens": 24, "n": 3, "seed": 7}
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        assert [x.message.content for x in stream.current_completion_snapshot.choices] == expected


def test_concurrent_clients_get_what_they_would_alone(client, chat_model):
    prompts = ["The tide " * 20 + str(at) * at for at in range(24)]

    def ask(prompt):
        return client.completions.create(model="chat", prompt=prompt, max_tokens=80, seed=1)

    with ThreadPoolExecutor(24) as pool:
        texts = [x.choices[0].text for x in pool.map(ask, prompts)]
    assert texts == [chat_model.generate(x, 80, 1.0, seed=1, chat=False) for x in prompts]


def test_completions_take_texts_and_ids(client, chat_model):
    def complete(prompt, **options):
        return client.completions.create(model="plain", prompt=prompt, temperature=0, **options)

    one, two = (chat_model.generate(x, 16, chat=False, details=True, logprobs=1) for x in "AB")
    both = complete(["A", "B"], n=2, logprobs=1)
    assert [x.text for x in both.choices] == [one.text, one.text, two.text, two.text]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (2, 64)
    logprobs = both.choices[3].logprobs
    assert logprobs.token_logprobs == two.logprobs
    assert logprobs.top_logprobs == [
        {x: y} for x, y in zip(logprobs.tokens, two.logprobs, strict=True)
    ]
    assert complete(chat_model.encode("A"), echo=True).choices[0].text == "A" + one.text
    assert "".join(x.choices[0].text for x in complete("A", stream=True)) == one.text
    ended = complete("A", logit_bias={"401": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")


def test_a_response_format_is_held_to(client):
    for seed in range(3):
        answer = client.chat.completions.parse(
            model="chat", messages=ASKED, response_format=Tide, seed=seed
        )
        assert isinstance(answer.choices[0].message.parsed, Tide)
    (choice,) = chat(client, response_format={"type": "json_object"}).choices
    assert choice.message.content.startswith("{")


def test_tools_go_through_the_template_and_can_be_forced(client, chat_model):
    named = {"type": "function", "function": {"name": "tide"}}
    forced = chat(client, tools=TOOLS, tool_choice=named, max_tokens=200)
    message = forced.choices[0].message
    (call,) = message.tool_calls
    assert (forced.choices[0].finish_reason, call.function.name, message.content) == (
        "tool_calls",
        "tide",
        None,
    )
    tide = Tide.model_validate_json(call.function.arguments)
    *_, last = chat(client, tools=TOOLS, tool_choice=named, max_tokens=200, stream=True)
    assert last.choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    required = chat(client, tools=TOOLS[:1], tool_choice="required", max_tokens=200)
    assert required.choices[0].message.tool_calls[0].function.arguments == "{}"

    assert forced.usage.prompt_tokens > chat(client).usage.prompt_tokens + 100
    assert chat(client, tools=TOOLS).choices[0].message.tool_calls is None
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "4 m"}]}
    later = chat(client, messages=[*ASKED, message, result], tools=TOOLS, tool_choice="none")
    flat = [
        *ASKED,
        {"role": "assistant", "content": tide.place},
        {"role": "tool", "content": "4 m"},
    ]
    assert later.choices[0].message.content == chat_model.generate(flat, 24)


def test_a_special_tokens_spelling_stays_text(client):
    def count(content):
        return chat(client, messages=[{"role": "user", "content": content}]).usage.prompt_tokens

    assert count("<|end|>") == count("<|end|}") > count("") + 3


def test_embeddings_are_the_models(client, server, folders):
    model = regard.Model.load(folders / "embedder")
    texts = [f"The tide {'rises ' * (at % 20)}" for at in range(100)]
    expected = model.embed(texts)

    def embed(inputs, **options):
        answer = client.embeddings.create(model="embedder", input=inputs, **options)
        return [each.embedding for each in answer.data]

    assert np.array_equal(embed(texts), expected)
    assert np.array_equal(embed(model.encode(texts[1]), encoding_format="float"), expected[1:2])
    assert base64.b64decode(embed(texts[2], encoding_format="base64")[0]) == expected[2].tobytes()
    short = expected[0, :8] / np.linalg.norm(expected[0, :8]) * np.linalg.norm(expected[0])
    np.testing.assert_allclose(embed(texts[0], dimensions=8)[0], short, rtol=1e-5)
    with pytest.raises(openai.BadRequestError, match="input 1 has more than the model's 160"):
        embed(["a", "tide " * 500])
    assert np.array_equal(
        embed("tide " * 500, extra_body={"truncate": True}), model.embed(["tide " * 500])
    )
    with ThreadPoolExecutor(16) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(embed, texts))), expected)
    assert server.metric("batches_total", model="embedder") > 0


def test_rerank_orders_the_documents(client, folders):
    documents = ["The moon pulls the sea.", "Bread needs yeast.", "Tides.", "a " * 900]
    logits = regard.Model.load(folders / "ranker").rerank("Why tides?", documents)
    body = {"model": "ranker", "query": "Why tides?", "top_n": 3, "return_documents": True}
    body["documents"] = [{"text": documents[0]}, *documents[1:]]
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [x["index"] for x in results] == list(np.argsort(-logits)[:3])
    for each in results:
        assert each["document"] == {"text": documents[each["index"]]}
        assert each["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logits[each["index"]])))


def test_models_health_and_the_key(client, server):
    assert [x.id for x in client.models.list()] == ["chat", "plain", "embedder", "ranker"]
    assert client.models.retrieve("ranker").object == "model"
    with pytest.raises(openai.NotFoundError) as missing:
        chat(client, model="./chat")
    assert missing.value.code == "model_not_found"
    with server.client("high-water") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    paths = ["/health", "/metrics", "/openapi.json"]
    assert [server.http.get(x, headers={"authorization": ""}).status_code for x in paths] == [
        200,
        401,
        401,
    ]
    assert server.metric("responses_total", route="/v1/chat/completions", status="404") > 0


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def with_schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"audio": {}}, "audio: Regard does not have it"),
        ({"stop": [""]}, "stop.0: "),
        ({"logit_bias": {"402": 1}}, "expected a token below 402"),
        ({"logit_bias": {"4": "x"}}, "from -100 to 100"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"model": "plain"}, "no chat template"),
        ({"model": "ranker"}, "cannot generate"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "lone surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"messages": [{"role": "user", "content": "\1" * 2100}]}, "window of 2048"),
        ({"messages": [{"role": "user", "content": "secret " * 10**6}]}, "window of 2048"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"temperature": float("nan")}, "finite"),
        (with_schema(nested(70)), "nested more than 64"),
        (with_schema({"enum": list(range(60000))}), "more than 262,144 bytes"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (with_schema({"$ref": "other.json"}), "cannot be followed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_its_cause(server, options, cause):
    body = json.dumps({"model": "chat", "messages": ASKED, "stream": True} | options)
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_bad_bodies_and_routes_get_error_bodies(server):
    def status(content, path="/v1/completions"):
        response = server.http.post(
            path, content=content, headers={"content-type": "application/json"}
        )
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
        return response.status_code

    assert [status(x) for x in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 10**5)] == [400] * 5
    assert status(b" " * (9 << 20)) == status(iter([b" " * (1 << 20)] * 9)) == 413
    assert (status(b"{}", "/v1/images"), status(b"{}", "/health")) == (404, 405)


def send(server, body):
    """Gives the connection, without waiting for the answer."""
    text = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {KEY}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def test_leaving_frees_the_pages_a_full_queue_refuses_and_sigterm_waits(folders):
    with Server(folders, "chat", "--max-requests", "130", "--max-running", "2") as own:
        for stream in (False, True):
            made = own.metric("generated_tokens_total")
            with send(own, ENDLESS | {"stream": stream}):
                own.wait_for("cache_sequences", 2)
                full = own.http.post("/v1/completions", json=ENDLESS)
                assert (full.status_code, full.headers["retry-after"]) == (429, "1")
            own.wait_for("cache_sequences", 0)
            assert own.metric("requests_waiting") == 0
            assert own.metric("generated_tokens_total") - made < 128 * 2000
            # Those that have ended leave their pages as prefixes.
            assert own.metric("cache_bytes") == 0 or own.metric("generated_tokens_total") >= 2000

        with own.client() as client:
            chunks = client.completions.create(**ENDLESS | {"n": 2}, stream=True)
            next(chunks)
            own.process.send_signal(signal.SIGTERM)
            reasons = [x.choices[0].finish_reason for x in chunks]
        assert list(filter(None, reasons)) == ["length"] * 2
        assert own.process.wait(60) == 0


def test_what_is_wrong_at_the_start_is_named(server, folders):
    assert "cannot listen" in refusal("serve", "none", "--port", str(server.port))
    assert "API key" in refusal("serve", str(folders / "chat"), "--api-key", "")


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.name)
def test_requests_from_the_openapi_schema_find_no_5xx(server, mode):
    document = server.http.get("/openapi.json").json()
    kinds = document["components"]["schemas"]
    # With any name and length, few would get past the 404, and those would run to the window's end.
    for kind, name in {
        "Chat": "chat",
        "Completion": "plain",
        "Embedding": "embedder",
        "Rerank": "ranker",
    }.items():
        body = kinds[f"{kind}Request"]
        body["properties"]["model"] = {"const": name}
        for key in {"n", "max_tokens", "max_completion_tokens"} & set(body["properties"]):
            body["properties"][key] = {"type": "integer", "minimum": 1, "maximum": 4}
            body["required"].append(key)
    operations = [
        each.ok() for each in schemathesis.openapi.from_dict(document).get_all_operations()
    ]
    assert len(operations) == 8
    statuses = set()

    @settings(max_examples=100)
    @given(
        st.one_of([x.as_strategy(generation_mode=mode) for x in operations if x.method == "post"])
    )
    def check(case):
        content = case.body if isinstance(case.body, bytes) else json.dumps(case.body, default=str)
        response = server.http.post(
            case.path, content=content, headers={"content-type": "application/json"}
        )
        assert response.status_code < 500
        assert "server_error" not in response.text
        statuses.add(response.status_code)

    check()
    assert (200 if mode.is_positive else 400) in statuses
