"""From a request's body to the engine's job. It may take a while, and so runs on a thread."""

import contextlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from regard._model.chat import encode_chat
from regard._model.controls import Controls
from regard._model.schema import check_json
from regard._scalars import number, text
from regard._serve.errors import ApiError, refusing
from regard._serve.protocol import (
    ChatRequest,
    CompletionRequest,
    Function,
    Generating,
    Message,
    NamedTool,
    listed,
)
from regard._serve.served import Served
from regard._serve.tools import call_schemas, on_its_own
from regard._serve.worker import Job


def _logit_bias(served: Served, given: dict[str, Any]) -> dict[int, float]:
    bias, count = {}, served.model.info.vocabulary
    with refusing("logit_bias"):
        for key, value in given.items():
            if not (key.isdecimal() and len(key) < 12 and int(key) < count):
                raise ValueError(f"logit_bias has the key {key!r}, expected a token below {count}")
            if not isinstance(value, (int, float)) or not -100 <= value <= 100:
                raise ValueError(f"logit_bias of {key} must be a number from -100 to 100")
            bias[int(key)] = number("logit_bias", key, value)
    return bias


def _job(
    served: Served,
    request: Generating,
    prompts: Sequence[Sequence[int]],
    schema: dict[str, Any] | None,
    *,
    max_tokens: int | None,
    logprobs: int | None,
) -> Job:
    bias = _logit_bias(served, request.logit_bias)
    controls = [
        Controls(
            temperature=request.temperature,
            top_k=request.top_k if request.top_k > 0 else None,
            top_p=request.top_p,
            min_p=request.min_p,
            seed=None if request.seed is None else (request.seed + choice) % 2**64,
            repetition_penalty=request.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=bias,
            stop=request.stop,
            max_tokens=max_tokens,
            logprobs=logprobs,
        )
        for choice in range(request.n)
    ]
    with refusing("response_format" if request.response_format.type != "text" else "tools"):
        compiled = served.model._schema(schema)
    return Job([(prompt, each) for prompt in prompts for each in controls], compiled)


def _format_schema(request: Generating) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted.type != "json_schema":
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise ApiError(400, "response_format has no json_schema", "response_format")
    return wanted.json_schema.definition


def completion_job(served: Served, request: CompletionRequest) -> Job:
    if request.echo and request.logprobs is not None:
        raise ApiError(400, "a prompt's log-probabilities are not given: leave echo out", "echo")
    tokens, most = served.model._tokens, served.model.info.max_length
    with refusing("prompt"):
        prompts = [
            tokens.encode(text("generate", "prompt", each), most=most)
            if isinstance(each, str)
            else served.check_ids(each, "prompt")
            for each in listed(request.prompt)
        ]
    schema = _format_schema(request)
    return _job(
        served, request, prompts, schema, max_tokens=request.max_tokens, logprobs=request.logprobs
    )


def _for_template(message: Message) -> dict[str, Any]:
    """As Transformers' templates take it."""
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a message of the {message.role} has no content")
    own = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    own["role"] = "system" if message.role == "developer" else message.role
    parts = message.content or ""
    own["content"] = parts if isinstance(parts, str) else "\n".join(x.text for x in parts)
    for given in message.tool_calls:
        call = given.model_dump()
        with contextlib.suppress(ValueError, RecursionError):  # A model's call may be broken.
            arguments = json.loads(given.function.arguments)
            check_json("arguments", arguments)
            call["function"]["arguments"] = arguments
        own.setdefault("tool_calls", []).append(call)
    return own


def callable_functions(request: ChatRequest) -> list[Function]:
    choice = request.tool_choice
    functions = [tool.function for tool in request.tools if choice != "none"]
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    return functions


def _chat_schema(request: ChatRequest) -> dict[str, Any] | None:
    calls, answer = call_schemas(callable_functions(request)), _format_schema(request)
    if not calls:
        return answer
    if request.tool_choice != "auto":
        return {"anyOf": calls}
    return None if answer is None else {"anyOf": [*calls, on_its_own(answer, "answer")]}


def chat_job(served: Served, request: ChatRequest) -> Job:
    model = served.model
    served.require(model._tokens.chat_template, "chat, since it has no chat template")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    schema = _chat_schema(request)
    with refusing("tools"):
        check_json("tools", [tool.function.parameters for tool in request.tools])
    tools = [
        x.model_dump(exclude_none=True) for x in request.tools if request.tool_choice != "none"
    ]
    with refusing("messages"):
        messages = list(map(_for_template, request.messages))
        prompt = encode_chat(
            model._tokens, messages, datetime.now(), model.info.max_length, tools or None
        )
    return _job(
        served,
        request,
        [prompt],
        schema,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
