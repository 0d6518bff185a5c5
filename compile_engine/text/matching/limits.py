"""This module has the limits on a grammar that is not plain, and the order in which such grammars compile."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from compile_engine.errors import RequestError
from compile_engine.text.sandbox.processes import LimitExceededError, Limits

T = TypeVar("T")

COMPILE_LIMITS = Limits(cpu_s=5, memory_bytes=512 << 20, result_bytes=8 << 20)
# One token of one completion may take this much CPU time. The engine's steps go on meanwhile.
TOKEN_BUDGET_S = 1
# This holds where a grammar begins in the middle of a token, which the step has to wait for.
BLOCKING_BUDGET_S = 0.1
# One vocabulary's compiled grammars may hold this much memory. A full queue could have thousands.
MAX_HELD_BYTES = 4 << 30

_FIRST_TRY_LIMITS = COMPILE_LIMITS._replace(cpu_s=0.25)
_first_tries = threading.Semaphore(4)
_second_tries = threading.Semaphore(2)


def compile_in_turn(compile_within: Callable[[Limits], T], label: str) -> T:
    """Calls `compile_within` with a short limit, and then with the whole one.

    Each try has its own queue, so few processes compile at once, and no quick grammar waits long.
    """
    with suppress(LimitExceededError), _first_tries:
        return compile_within(_FIRST_TRY_LIMITS)
    with suppress(LimitExceededError), _second_tries:
        return compile_within(COMPILE_LIMITS)
    raise RequestError(
        f"{label} cannot be enforced: it is nested too deeply, or takes more than {COMPILE_LIMITS.cpu_s} s of CPU time "
        f"or {COMPILE_LIMITS.memory_bytes >> 20} MiB to compile."
    )
