"""This command tries the named causal-LM types. With none, it tries all and writes docs/reference/model-sweep.md."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.zoo.pages import MODEL_PAGE, model_page
from tests.zoo.trial import COMPILED, work


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--no-switches", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    types = arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    jobs = [(name, name in COMPILED and not arguments.no_compile, not arguments.no_switches) for name in types]
    verdicts = {}
    switched = {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, verdict, others in pool.map(work, jobs):
            verdicts[name] = verdict
            print(name, verdict.outcome, " ".join(verdict.detail.split()), flush=True)
            for settings, other in others.items():
                switched[name, settings] = other
                print(f"  with {settings}:", other.outcome, " ".join(other.detail.split()), flush=True)
    if not (arguments.types or arguments.no_compile or arguments.no_switches):
        MODEL_PAGE.write_text(model_page(verdicts, switched))
    sys.exit(any(verdict.outcome in ("wrong", "crashed") for verdict in (*verdicts.values(), *switched.values())))


if __name__ == "__main__":
    main()
