"""/v1/chat/completions and /v1/completions."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse

from regard._serve.choices import ChatChoice, Spelling, TextChoice
from regard._serve.errors import api_error, json_response, log_failure
from regard._serve.prompts import callable_functions, chat_job, completion_job
from regard._serve.protocol import ChatRequest, CompletionRequest, Generating, listed
from regard._serve.served import Served
from regard._serve.worker import Job, Update


class _Answer:
    def __init__(
        self, request: Generating, job: Job, choices: Sequence[ChatChoice | TextChoice]
    ) -> None:
        self._request = request
        self._choices = choices
        self._prompt_tokens = sum(len(prompt) for prompt, _ in job.choices[:: request.n])
        self._made = 0
        self._cached: dict[int, int] = {}  # A prompt counts once, whatever `n` is.
        self._head = {
            "id": f"{choices[0].ID}-{secrets.token_hex(12)}",
            "object": choices[0].CHUNK_KIND if request.stream else choices[0].KIND,
            "created": int(time.time()),
            "model": request.model,
        }

    def _chunk(self, update: Update) -> dict[str, Any]:
        self._made += update.tokens
        if update.index % self._request.n == 0:
            self._cached[update.index] = update.cached_tokens
        return self._choices[update.index].chunk(update)

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._made,
            "total_tokens": self._prompt_tokens + self._made,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    async def whole(self, updates: AsyncIterator[Update]) -> dict[str, Any]:
        chunks: list[list[dict[str, Any]]] = [[] for _ in self._choices]
        async for update in updates:
            chunks[update.index].append(self._chunk(update))
        choices = [self._choices[0].whole(own) for own in chunks]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[str]:
        def event(body: dict[str, Any]) -> str:
            return f"data: {json.dumps(body, allow_nan=False)}\n\n"

        try:
            async for update in updates:
                yield event(self._head | {"choices": [self._chunk(update)]})
        except Exception as error:  # The status has been sent.
            if (told := api_error(error)) is not error:
                log_failure(error)
            yield event(told.body)
            return
        if self._request.stream_options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"


def _chat(served: Served, request: ChatRequest) -> tuple[Job, Sequence[ChatChoice]]:
    job = chat_job(served, request)
    spelling = Spelling(served.model) if request.logprobs else None
    tools = [function.name for function in callable_functions(request)]
    return job, [ChatChoice(spelling, request, tools) for _ in job.choices]


def _text(served: Served, request: CompletionRequest) -> tuple[Job, Sequence[TextChoice]]:
    job = completion_job(served, request)
    spelling = None if request.logprobs is None else Spelling(served.model)
    echoes = [
        "" if not request.echo else each if isinstance(each, str) else served.model.decode(each)
        for each in listed(request.prompt)
    ]
    return job, [TextChoice(spelling, echo) for echo in echoes for _ in range(request.n)]


async def generate(
    served: Served, request: ChatRequest | CompletionRequest, until: contextlib.ExitStack
) -> Response:
    served.require(served.worker, "generate text")
    assert served.worker is not None
    job, choices = await asyncio.to_thread(
        lambda: (
            _chat(served, request) if isinstance(request, ChatRequest) else _text(served, request)
        )
    )
    updates = await served.worker.submit(job, until)
    answer = _Answer(request, job, choices)
    if not request.stream:
        return json_response(await answer.whole(updates))
    headers = {"cache-control": "no-cache"}
    return StreamingResponse(answer.events(updates), 200, headers, "text/event-stream")
