"""Tries every image-text type with images, or those that are named. A run of all rewrites docs/image-sweep.md."""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.zoo.__main__ import PAGE, reason
from tests.zoo.image_trial import try_images
from tests.zoo.trial import quiet_process


def work(model_type):
    with warnings.catch_warnings(action="ignore"):
        return try_images(model_type)


def page(verdicts):
    counts = Counter(each.outcome for each in verdicts.values())
    lines = [
        "# Image sweep",
        "",
        "`make zoo` generates this page. Do not edit it. [The images page](images.md#models) has the method.",
        "",
        f"Of the {len(verdicts)} image-text types in transformers {transformers.__version__},",
        ", ".join(f"{counts[each]} are {each}" for each in ("right", "refused", "untested", "wrong"))
        + f", and {counts['crashed']} crash.",
        "",
        "| Type | Outcome | Error, or why |",
        "|---|---|---|",
    ]
    return "\n".join([*lines, *(f"| {name} | {x.outcome} | {reason(x)} |" for name, x in verdicts.items())]) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo.images", description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    types, verdicts = arguments.types or sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES), {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), quiet_process) as pool:
        for name, verdict in zip(types, pool.map(work, types), strict=True):
            verdicts[name] = verdict
            print(name, verdict.outcome, " ".join(verdict.detail.split()), flush=True)
    if not arguments.types:
        PAGE.with_name("image-sweep.md").write_text(page(verdicts))
    sys.exit(any(each.outcome in ("wrong", "crashed") for each in verdicts.values()))


if __name__ == "__main__":
    main()
