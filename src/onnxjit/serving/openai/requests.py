"""The requests of OpenAI's protocol, with the further fields that servers of open models take.

A field that is unknown may change the answer, so it is refused, as OpenAI does. Null stands for a
field's default.
"""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from onnxjit.serving.openai.errors import Refusal

_MOST_TEXTS, _MOST_TOOLS, MOST_CHOICES = 2048, 1024, 128
_ROLES = "system", "developer", "user", "assistant", "tool"

_R = TypeVar("_R", bound="Request")


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _texts(given: Any) -> list[str | list[int]]:
    if isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int):
        given = [given]
    if not isinstance(given, list) or not 1 <= len(given) <= _MOST_TEXTS:
        raise ValueError(f"give a text, a list of token ids, or 1 to {_MOST_TEXTS} of either")
    for text in given:
        if not (isinstance(text, str) or (type(text) is list and set(map(type, text)) <= {int})):
            raise ValueError("each text must be a string or a list of token ids")
    return given


Texts = Annotated[list[str | list[int]], PlainValidator(_texts)]


class Part(BaseModel):
    """An object within a request."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {key: x for key, x in given.items() if x is not None} if is_object else given


class Request(Part):
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"metadata", "store", "service_tier", "request_id", "priority", "keep_alive"}
    )
    """Fields that leave the answer as it is."""
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the answer, with the values at which they do not."""

    model: str | None = None
    user: str | None = None


class Embedding(Request):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class StreamOptions(Part):
    include_usage: bool = False


class Generation(Request):
    harmless = Request.harmless | {
        *("prediction", "prompt_cache_options", "prompt_cache_retention"),
        *("cache_prompt", "id_slot", "usage"),
    }
    unsupported = {
        "min_tokens": (0,),
        "typical_p": (1,),
        "length_penalty": (1,),
        "mirostat": (0,),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    stop: Annotated[list[str], BeforeValidator(_listed)] = Field([], max_length=64)
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1 << 18)
    response_format: ResponseFormat | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    cache_salt: str | None = None


class JsonSchema(Part):
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")
    """Where llama.cpp's server takes the schema."""

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.content
        if self.type == "json_schema" and self.content is None:
            raise _missing("response_format.json_schema")
        return {"type": "object"} if self.content is None else self.content


class Completion(Generation):
    unsupported = Generation.unsupported | {"suffix": ("",)}

    prompt: Texts
    max_tokens: int = Field(16, ge=0)
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Templates would drop these faults in silence. The model's own checks find the others."""
    if (role := given.get("role")) not in _ROLES:
        raise ValueError(f"its role must be one of {list(_ROLES)}, not {role!r:.50}")
    if given.get("content") is None and role != "assistant":
        raise ValueError("it has no content")
    for key in filter(given.get, ("audio", "function_call")):
        raise ValueError(f"its {key!r} is not supported")
    return given


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]] = Field(max_length=_MOST_TOOLS)


def _choice(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "allowed_tools":
        return AllowedTools.model_validate(given.get("allowed_tools"))
    if isinstance(given, dict) or given in ("none", "auto", "required"):
        return given
    raise ValueError("give 'none', 'auto', 'required' or an object that names tools")


class Chat(Generation):
    unsupported = Generation.unsupported | {
        "audio": (),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
    }

    messages: list[Annotated[dict[str, Any], AfterValidator(_message)]] = Field(
        min_length=1, fail_fast=True
    )
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[dict[str, Any]] = Field([], max_length=_MOST_TOOLS)
    tool_choice: Annotated[Any, PlainValidator(_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})


def parsed(kind: type[_R], body: bytes) -> _R:
    try:
        message = orjson.loads(body)
    except ValueError as error:
        raise Refusal(f"The request is not JSON: {error}.", None) from None
    if not isinstance(message, dict):
        raise Refusal("The request must be a JSON object.", None)
    for name, given in message.items():
        if given is None or name in kind.model_fields or name in kind.harmless:
            continue
        if name not in kind.unsupported:
            cause = f"The parameter {name[:100]!r} is unknown."
            raise Refusal(cause, name[:100], "unknown_parameter")
        if given not in kind.unsupported[name]:
            hint = " Use 'tools' and 'tool_choice'." * name.startswith("function")
            cause = f"The parameter {name!r} is not supported.{hint}"
            raise Refusal(cause, name, "unsupported_parameter")
    try:
        return kind.model_validate(message)
    except ValidationError as error:
        raise _refusal(error) from None


def _missing(param: str) -> Refusal:
    return Refusal(f"The parameter {param!r} is missing.", param, "missing_required_parameter")


def _refusal(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False)[0]
    steps = (f"[{x}]" if isinstance(x, int) else f".{x:.50}" for x in first["loc"] if x != "[key]")
    param = "".join(steps)[1:]
    if first["type"] == "missing":
        return _missing(param)
    cause = first["msg"].removeprefix("Value error, ").partition(" or instance of ")[0]
    code = "invalid_type" if first["type"].endswith("_type") else "invalid_value"
    return Refusal(
        f"The parameter {param!r} is invalid: {cause[0].lower()}{cause[1:]}.", param, code
    )
