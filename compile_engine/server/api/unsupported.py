"""These tables list the unsupported fields of OpenAI's, Anthropic's, vLLM's and llama.cpp's APIs.

Each field here would change a result. It is listed with its neutral values, at which it changes
nothing, as at null. Any other value gets a 400. A field that is neither here nor in a request's own
class is ignored: it bears on speed, billing or diagnostics, or only on a feature that is refused.

A nested field is named by its path, such as `tools.allowed_callers`, in which a list stands for
each of its items. Unsupported kinds of tools, items and content parts are refused where the
supported kinds are read.
"""

from collections.abc import Container, Mapping
from typing import Any

Fields = dict[str, tuple[Any, ...]]
NestedFields = Mapping[str, Container[Any]]


class _ListsWith:
    """This container holds every list that has a certain item."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def __contains__(self, value: object) -> bool:
        return isinstance(value, list) and self._item in value


def _neutral_at(*values: Any, names: str) -> Fields:
    return dict.fromkeys(names.split(), values)


def _only_null(names: str) -> Fields:
    return _neutral_at(names=names)


ANY_ROUTE = (
    _only_null("chat_template")
    | _neutral_at([], names="documents lora")
    | _neutral_at({}, names="mm_processor_kwargs media_io_kwargs")
)

GENERATION = (
    ANY_ROUTE
    # vLLM's
    | _neutral_at(True, names="include_reasoning")
    | _neutral_at(False, names="use_beam_search watermarking return_tokens_as_token_ids")
    | _neutral_at(False, names="return_token_ids return_token_offsets return_prompt_text return_weight_versions")
    | _neutral_at([], names="logits_processors logprob_token_ids")
    | _neutral_at({}, names="vllm_xargs kv_transfer_params ec_transfer_params repetition_detection")
    | _only_null("truncate_prompt_tokens prompt_logprobs prompt_embeds")
    | _only_null("guided_whitespace_pattern structural_tag")
    # llama.cpp's
    | _neutral_at(1, names="repeat_penalty typical_p tfs_z")
    | _neutral_at(0, names="mirostat dynatemp_range dry_multiplier xtc_probability n_probs n_indent")
    | _neutral_at(0, 1, names="min_keep")
    | _neutral_at(0, -1, names="top_n_sigma t_max_predict_ms")
    | _neutral_at(-1, names="adaptive_target")
    | _neutral_at(True, names="parse_tool_calls")
    | _neutral_at(False, names="return_tokens post_sampling_probs grammar_lazy reasoning_control")
    | _neutral_at("", names="generation_prompt chat_parser")
    | _neutral_at([], names="grammar_triggers preserved_tokens response_fields image_data multimodal_data")
    | _neutral_at("auto", "deepseek", names="reasoning_format")
    | _only_null("samplers chat_format")
)

COMPLETION = GENERATION | {"suffix": ("",), "add_special_tokens": (True,), "tools": ([],)}

CHAT: Fields = (
    GENERATION
    | {"functions": ([],), "function_call": ("none", "auto")}
    | {"modalities": (["text"],), "verbosity": ("medium",)}
    | _neutral_at(False, names="echo add_special_tokens")
    | _only_null("audio moderation web_search_options")
)
IN_CHAT: NestedFields = {
    "messages.tools": ([],),
    "messages.task": (),
    "messages.reasoning.type": (),
}

RESPONSES = (
    GENERATION
    | {"background": (False,), "top_logprobs": (0,), "context_management": ([],)}
    | {"enable_response_messages": (False,), "previous_input_messages": ([],)}
    | _only_null("conversation prompt moderation")
)
IN_RESPONSES: NestedFields = {
    "image.context_compression": ("auto", "disabled"),
    "input.async": (False,),
    "input.caller.type": ("direct",),
    "prompt_cache_options.prewarm": (False,),
    "reasoning.context": ("auto", "current_turn"),
    "reasoning.experimental.persistent": (),
    "reasoning.mode": ("standard",),
    "text.verbosity": ("medium",),
    "tools.allowed_callers": _ListsWith("direct"),
    "tools.async": (False,),
    "tools.defer_loading": (False,),
    "tools.tools.allowed_callers": _ListsWith("direct"),
    "tools.tools.async": (False,),
    "tools.tools.defer_loading": (False,),
}

COUNT_TOKENS = GENERATION | _neutral_at([], names="mcp_servers") | _only_null("container thread")
MESSAGES = COUNT_TOKENS | _only_null("compaction")
IN_MESSAGES: NestedFields = {
    "context_management.edits.type": ("clear_thinking_20251015",),
    "messages.clear_at": ("never", "next_user_message"),
    "messages.content.caller.type": ("direct",),
    "messages.content.content.transformations.oversized_image": ("downsize",),
    "messages.content.status": ("completed", "failed"),
    "messages.content.toolset_name": (),
    "messages.content.transformations.oversized_image": ("downsize",),
    "output_config.task_budget": (),
    "resumption.type": ("disabled",),
    "tools.allowed_callers": _ListsWith("direct"),
}

_POOLING = (
    ANY_ROUTE
    | {"stream": (False,), "add_special_tokens": (True,), "n": (1,)}
    | {"padding": (False, "do_not_pad")}
    | _only_null("normalize use_activation activation truncation_side cache_salt")
)

EMBEDDING = (
    _POOLING | {"embed_dtype": ("float32",), "endianness": ("native", "little")} | _only_null("messages embd_normalize")
)

CLASSIFICATION = _POOLING | _only_null("messages")

RERANK = (
    {name: values for name, values in _POOLING.items() if name != "documents"}
    | _neutral_at(0, names="max_tokens_per_query max_tokens_per_doc")
    | {"instruction": ("",), "chat_template_kwargs": ({},)}
)

TOKENIZE = ANY_ROUTE | {"add_special": (), "parse_special": (True,), "with_pieces": (False,)}
