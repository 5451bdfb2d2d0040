"""One choice of a response, as chunks and as a whole, for each of the two routes that generate."""

from typing import Any

from regard._model.model import Model
from regard._model.tokens import BROKEN
from regard._serve.protocol import ChatRequest
from regard._serve.tools import CallFinder
from regard._serve.worker import Update


class Spelling:
    """How log-probabilities name a token."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._before = list(model._tokens.encode("a", special=False))  # So that a space shows.

    def bytes_of(self, token: int) -> bytes:
        tokens = self._model._tokens
        text = tokens.text_after(self._before, [token])
        if BROKEN in text:
            return self._model._byte_tokenizer.decode_bytes([token])
        return (text or tokens.plain.id_to_token(token) or "").encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        own = self.bytes_of(token)
        return {
            "token": own.decode(errors="backslashreplace"),
            "logprob": logprob,
            "bytes": list(own),
        }


def _joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """The last chunk, with the log-probabilities of all."""
    last = chunks[-1]
    logprobs = last["logprobs"] and {
        key: [each for chunk in chunks for each in chunk["logprobs"][key]]
        for key in last["logprobs"]
    }
    return {"index": last["index"], "logprobs": logprobs, "finish_reason": last["finish_reason"]}


class TextChoice:
    KIND, CHUNK_KIND, ID = "text_completion", "text_completion", "cmpl"

    def __init__(self, spelling: Spelling | None, echo: str) -> None:
        self._spelling = spelling
        self._echo = echo
        self._offset = 0

    def _logprobs(self, spelling: Spelling, update: Update) -> dict[str, Any]:
        tokens, offsets = [spelling.text_of(x[0][0]) for x in update.logprobs], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [x[0][1] for x in update.logprobs],
            "top_logprobs": [
                {spelling.text_of(token): logprob for token, logprob in x[1:] + x[:1]}
                for x in update.logprobs
            ],
            "text_offset": offsets,
        }

    def chunk(self, update: Update) -> dict[str, Any]:
        text, self._echo = self._echo + "".join(update.pieces), ""
        return {
            "index": update.index,
            "text": text,
            "logprobs": self._spelling and self._logprobs(self._spelling, update),
            "finish_reason": update.finish_reason,
        }

    @staticmethod
    def whole(chunks: list[dict[str, Any]]) -> dict[str, Any]:
        return _joined(chunks) | {"text": "".join(chunk["text"] for chunk in chunks)}


class ChatChoice:
    KIND, CHUNK_KIND, ID = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, spelling: Spelling | None, request: ChatRequest, tools: list[str]) -> None:
        self._spelling = spelling
        self._finder = CallFinder(tools)
        self._most_calls = None if request.parallel_tool_calls else 1
        self._opening: dict[str, Any] = {"role": "assistant"}

    def chunk(self, update: Update) -> dict[str, Any]:
        delta, self._opening = self._opening, {}
        content, reason = self._finder.add("".join(update.pieces)), update.finish_reason
        if reason is not None:
            rest, calls = self._finder.finish()
            content += rest
            if calls := calls[: self._most_calls]:
                delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls)]
                reason = "tool_calls" if reason == "stop" else reason
        if content:
            delta["content"] = content
        spelling = self._spelling
        logprobs = spelling and {
            "content": [
                spelling.entry(*own) | {"top_logprobs": [spelling.entry(*x) for x in likeliest]}
                for own, *likeliest in update.logprobs
            ]
        }
        return {
            "index": update.index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    @staticmethod
    def whole(chunks: list[dict[str, Any]]) -> dict[str, Any]:
        content = "".join(chunk["delta"].get("content", "") for chunk in chunks)
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if calls := chunks[-1]["delta"].get("tool_calls"):
            message["content"] = content or None
            message["tool_calls"] = [{k: v for k, v in x.items() if k != "index"} for x in calls]
        return _joined(chunks) | {"message": message}
