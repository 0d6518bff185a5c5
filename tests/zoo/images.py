"""This command tries the named image-text types. With none, it tries all and writes docs/reference/image-sweep.md."""

import argparse
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.zoo.image_trial import try_images
from tests.zoo.pages import IMAGE_PAGE, image_page
from tests.zoo.trial import quiet_process


def work(model_type):
    with warnings.catch_warnings(action="ignore"):
        return try_images(model_type)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo.images", description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    types = arguments.types or sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    verdicts = {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), quiet_process) as pool:
        for name, verdict in zip(types, pool.map(work, types), strict=True):
            verdicts[name] = verdict
            print(name, verdict.outcome, " ".join(verdict.detail.split()), flush=True)
    if not arguments.types:
        IMAGE_PAGE.write_text(image_page(verdicts))
    sys.exit(any(verdict.outcome in ("wrong", "crashed") for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
