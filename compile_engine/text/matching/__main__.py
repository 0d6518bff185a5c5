"""This module runs `worker.py` under its own name, by which its classes are pickled."""

import os

from compile_engine.text.matching.worker import main

if __name__ == "__main__":
    try:
        main()
    finally:
        # It exits at once, since freeing the token table would copy the pages that the forks share.
        os._exit(0)
