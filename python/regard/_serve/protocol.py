"""The bodies of requests, with their limits. A field that is not here is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

MOST_BODY_BYTES = 8 << 20
MOST_CHOICES = 128
MOST_INPUTS = 2048

T = TypeVar("T")
Inputs = Annotated[list[T], Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True)]
Ids = Annotated[
    list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)
]
Texts = str | Inputs[str] | Ids | Inputs[Ids]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Likeliest = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


def listed(texts: Texts) -> list[str] | list[list[int]]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts  # type: ignore[return-value]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > 64:
            raise ValueError("it has more than 64 fields")
        return {key: value for key, value in given.items() if value is not None}


class Echoed(Body):
    """Clients send back what they got, with fields of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class CalledFunction(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Inputs[TextPart] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=128, fail_fast=True)] = []
    tool_call_id: str | None = None


class FunctionName(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class ForModel(Body):
    model: str
    user: str = ""


class Generating(ForModel):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=4096)] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")


class ChatRequest(Generating):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Annotated[list[Tool], Field(max_length=128, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    # These change no result.
    metadata: Any = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = []
    prediction: Any = None
    prompt_cache_key: str = ""
    prompt_cache_options: Any = None
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False


class CompletionRequest(Generating):
    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 16
    logprobs: Likeliest | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class EmbeddingRequest(ForModel):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False


class Document(Echoed):
    text: str


class RerankRequest(ForModel):
    query: str
    documents: Inputs[str | Document]
    top_n: Count | None = None
    return_documents: bool = False
