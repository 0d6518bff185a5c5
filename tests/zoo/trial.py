"""One type's verdict."""

import logging
import tempfile
import traceback
import warnings
from typing import NamedTuple

import torch
import transformers

import compile_engine
from compile_engine.errors import first_line
from tests.models import prompts
from tests.reference import SCORED, TOLERANCE, error_of, logprobs_of
from tests.zoo.generation import generation_error_of
from tests.zoo.shrinking import VOCAB, WINDOW, auto_class_of, tiny_of
from tests.zoo.switches import switches_of

# These run through Inductor. The others run their rewritten graphs op by op, on the same kernels.
COMPILED = {"llama", "llama4_text", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2"}
COMPILED |= {"gemma3", "gemma3_text", "phi", "phi3", "gpt2", "gpt_neox", "opt", "granite", "olmo2", "cohere"}
COMPILED |= {"starcoder2", "smollm3", "glm4", "deepseek_v3", "gpt_oss"}
COMPILED |= {"qwen3_5", "lfm2", "granitemoehybrid", "nemotron_h", "kimi_linear", "jamba"}


class Verdict(NamedTuple):
    outcome: str  # "right", "refused", "untested", "wrong" or "crashed"
    detail: str
    sites: dict = {}  # noqa: RUF012


def try_type(model_type, compiled, **settings):
    """Through a checkpoint on disk, so that the names which transformers converts are covered."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            tiny_of(model_type, **settings).save_pretrained(folder)
            load = auto_class_of(model_type).from_pretrained
            reference = load(folder, dtype=torch.float32, attn_implementation="eager")
            if not logprobs_of(reference, [5, 6, 7]).isfinite().any(-1).all():
                raise ValueError("its logits are not finite")
        except Exception as error:
            return Verdict("untested", f"No tiny model runs in transformers: {first_line(error)}")
        try:
            return _compare(folder, reference, compiled)
        except compile_engine.UnsupportedModelError as error:
            return Verdict("refused", str(error))
        except Exception:
            return Verdict("crashed", traceback.format_exc(-3).replace("^", ""))


def _compare(folder, reference, compiled):
    with compile_engine.load(folder, compile=compiled, max_num_batched_tokens=24, kv_cache_tokens=1024) as engine:
        batch = prompts(1, 3 * WINDOW + 7, WINDOW - 2, 5, vocab=VOCAB)
        completions = engine.generate(batch, max_tokens=6, **SCORED)
        completions += engine.generate(
            batch[1][:50] + batch[3], max_tokens=3, logprobs=3, temperature=0
        )  # a prefix hit
        completions += engine.generate(batch[3], max_tokens=WINDOW + 4, **SCORED)  # an output longer than the window
        sites = {each.name: each.sites for each in engine.explain().stages[1:]}
    error = max(error_of(reference, each) for each in completions)
    if not error < TOLERANCE:
        return Verdict("wrong", f"{error:.0e}", sites)
    generated = max(generation_error_of(reference, completions[i]) for i in (1, 2, -1))
    if not generated < TOLERANCE:
        return Verdict("wrong", f"{generated:.0e} from generate", sites)
    return Verdict("right", f"{max(error, generated):.0e}", sites)


def try_switches(model_type):
    """By their settings, as text. All at once, and if that is not served, one by one."""
    switches = switches_of(model_type)
    verdicts = {_label(switches): try_type(model_type, False, **switches)} if switches else {}
    if len(switches) > 1 and verdicts[_label(switches)].outcome in ("refused", "untested"):
        return {_label({name: value}): try_type(model_type, False, **{name: value}) for name, value in switches.items()}
    return verdicts


def _label(settings):
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def quiet_process():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    logging.getLogger("compile_engine").addFilter(lambda record: "is capped at" not in record.getMessage())
    transformers.logging.disable_progress_bar()


def work(job):
    """In a process of the sweep."""
    quiet_process()
    with warnings.catch_warnings(action="ignore"):
        model_type, compiled, switched = job
        verdict = try_type(model_type, compiled)
        return model_type, verdict, try_switches(model_type) if switched and verdict.outcome == "right" else {}
