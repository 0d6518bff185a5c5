"""The fields of OpenAI's, Anthropic's, vLLM's and llama.cpp's APIs that would change a result, and that we lack.

Each has the values at which it changes nothing, besides null. Any other value gets a 400. A field that is not here, or
in a request's own class, is ignored: it bears on speed, billing or diagnostics, or only on a feature that is refused.
"""

from typing import Any

Fields = dict[str, tuple[Any, ...]]


def _idle_at(*values: Any, names: str) -> Fields:
    return dict.fromkeys(names.split(), values)


ANY_ROUTE = _idle_at(names="chat_template") | _idle_at([], names="documents lora")

GENERATION = (
    ANY_ROUTE
    # vLLM's
    | _idle_at(True, names="include_reasoning")
    | _idle_at(False, names="use_beam_search watermarking return_tokens_as_token_ids")
    | _idle_at(False, names="return_token_ids return_token_offsets return_prompt_text return_weight_versions")
    | _idle_at([], names="logits_processors logprob_token_ids")
    | _idle_at({}, names="vllm_xargs kv_transfer_params ec_transfer_params repetition_detection")
    | _idle_at(names="truncate_prompt_tokens prompt_logprobs prompt_embeds")
    | _idle_at(names="guided_whitespace_pattern structural_tag")
    # llama.cpp's
    | _idle_at(1, names="repeat_penalty typical_p tfs_z")
    | _idle_at(0, names="mirostat dynatemp_range dry_multiplier xtc_probability n_probs n_indent")
    | _idle_at(0, 1, names="min_keep")
    | _idle_at(0, -1, names="top_n_sigma t_max_predict_ms")
    | _idle_at(-1, names="adaptive_target")
    | _idle_at(True, names="parse_tool_calls")
    | _idle_at(False, names="return_tokens post_sampling_probs grammar_lazy reasoning_control")
    | _idle_at("", names="generation_prompt chat_parser")
    | _idle_at([], names="grammar_triggers preserved_tokens response_fields image_data multimodal_data")
    | _idle_at("auto", "deepseek", names="reasoning_format")
    | _idle_at(names="samplers chat_format")
)

COMPLETION = GENERATION | {"suffix": ("",), "add_special_tokens": (True,), "tools": ([],)}

CHAT = (
    GENERATION
    | {"functions": ([],), "function_call": ("none", "auto"), "modalities": (["text"],), "verbosity": ("medium",)}
    | _idle_at(False, names="echo add_special_tokens")
    | _idle_at(names="audio moderation web_search_options")
)

RESPONSES = (
    GENERATION
    | {"background": (False,), "top_logprobs": (0,), "context_management": ([],)}
    | _idle_at(names="conversation prompt moderation")
)

MESSAGES = GENERATION | _idle_at([], names="mcp_servers") | _idle_at(names="container")

_POOLING = (
    ANY_ROUTE
    | {"stream": (False,), "add_special_tokens": (True,), "n": (1,), "padding": (False, "do_not_pad")}
    | _idle_at(names="normalize use_activation activation truncation_side cache_salt")
)

EMBEDDING = (
    _POOLING
    | {"embed_dtype": ("float32",), "endianness": ("native", "little")}
    | _idle_at(names="messages embd_normalize")
)

CLASSIFICATION = _POOLING | _idle_at(names="messages")

RERANK = (
    {name: idle for name, idle in _POOLING.items() if name != "documents"}
    | _idle_at(0, names="max_tokens_per_query max_tokens_per_doc")
    | {"instruction": ("",), "chat_template_kwargs": ({},)}
)

TOKENIZE = ANY_ROUTE | {"add_special": (), "parse_special": (True,), "with_pieces": (False,)}
