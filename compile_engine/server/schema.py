"""The bodies of requests. Types are checked here, and ranges where Python's options are."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from compile_engine.errors import RequestError

_SAMPLING = {"max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids"}
_SAMPLING |= {"ignore_eos", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"}


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")


class StreamOptions(_Body):
    include_usage: bool | None = None


class GenerationRequest(_Body):
    # Fields of OpenAI's and vLLM's that would change the result, each with the values that change nothing.
    # Other unknown fields are ignored.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "response_format": ({"type": "text"},),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "suffix": ("",),
        "best_of": (1,),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "min_tokens": (0,),
        "use_beam_search": (False,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
        "chat_template": (),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def sampling(self) -> dict[str, Any]:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name in self.UNSUPPORTED and value not in self.UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported.")
        return {name: getattr(self, name) for name in _SAMPLING} | {"stop": self.stop or None}

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class CompletionRequest(GenerationRequest):
    prompt: str | list[Any]
    echo: bool | None = None
    logprobs: int | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        return super().sampling() | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
