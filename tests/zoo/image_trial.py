"""One image-text type's verdict on chats with images."""

import contextlib
import tempfile
import traceback

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import compile_engine
from compile_engine.errors import first_line
from compile_engine.hf.reference import generated_logprobs
from compile_engine.hf.source import open_structure
from compile_engine.hf.trace.images import why_no_images
from tests.reference import TOLERANCE
from tests.zoo.image_models import picture, save_tiny
from tests.zoo.trial import Verdict

GREEDY = {"logprobs": 3, "temperature": 0, "ignore_eos": True}


def turn(*parts, role="user"):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


def inputs_of(processor, chat):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(chat, **options))


def image_error_of(model, processor, chat, completion):
    """From `generate`, on what the processor's own chat gives."""
    inputs = inputs_of(processor, chat)
    assert inputs["input_ids"][0].tolist() == completion.prompt_token_ids
    rows = generated_logprobs(model, inputs, completion.token_ids)
    errors = [
        row[token] - x for row, top in zip(rows, completion.top_logprobs, strict=True) for token, x in top.items()
    ]
    return float(torch.stack(errors).abs().max())


def reference_in(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def _refusal_by_class(model_type):
    """What the engine says from the config alone, so that these need no tiny model."""
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        config = CONFIG_MAPPING[model_type](architectures=[MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]])
        for name in vars(config).keys() & {"image_token_id", "image_token_index"}:  # only a checkpoint may set it
            setattr(config, name, 3)
        config.save_pretrained(folder)
        try:
            reason = why_no_images(open_structure(folder, None, False).meta_model)
            return reason and f"No images: {reason}."
        except compile_engine.UnsupportedModelError as error:
            return None if "cannot build" in str(error) else str(error)
    return None


def try_images(model_type, compiled=False):
    if refusal := _refusal_by_class(model_type):
        return Verdict("refused", refusal)
    first = [turn("Look ", picture(0), "What?")]
    chats = [first, [turn("Look ", picture(1), "What?")]]
    later = [*first, turn("That.", role="assistant"), turn(picture(2, 56, 112), "And this?")]
    with tempfile.TemporaryDirectory() as folder:
        try:
            processor, reference = save_tiny(model_type, folder), reference_in(folder)
            one, other, _ = (generated_logprobs(reference, inputs_of(processor, x), [5]) for x in (*chats, later))
            if not (one - other).nan_to_num().abs().max() > 5 * TOLERANCE:
                raise ValueError("its answer does not depend on the image")
        except Exception as error:
            return Verdict("untested", f"No tiny model takes images in transformers: {first_line(error)}")
        try:
            step = 300 if model_type.startswith(("gemma", "shieldgemma")) else 37  # a span must fit one
            with compile_engine.load(
                folder, compile=compiled, max_num_batched_tokens=step, kv_cache_tokens=2**14
            ) as engine:
                completions = engine.chat(chats, max_tokens=4, **GREEDY) + engine.chat(later, max_tokens=4, **GREEDY)
            pairs = zip((*chats, later), completions, strict=True)
            error = max(image_error_of(reference, processor, *pair) for pair in pairs)
            return Verdict("right" if error < TOLERANCE else "wrong", f"{error:.0e}")
        except compile_engine.UnsupportedModelError as error:
            return Verdict("refused", str(error))
        except Exception as error:
            if "cannot take images: " in str(error):
                return Verdict("refused", f"No images: {str(error).partition('cannot take images: ')[2]}")
            return Verdict("crashed", traceback.format_exc(-3).replace("^", ""))
