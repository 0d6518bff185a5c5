"""This module spares Triton's interpreter two kinds of work that have no effect, and take most of its time."""

import dataclasses

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def skip_idle_work(monkeypatch):
    # The interpreter tests each 32-bit sum and product for overflow, but asserts the result only in debug mode.
    options = interpreter_builder.options
    monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(options, sanitize_overflow=options.debug))

    # At each call of a jit function, it patches the language modules that the function's module imports. The patches
    # hold until the launch ends, so once for each module is enough.
    patched_modules = set()
    launch = InterpretedFunction.run
    patch_and_call = InterpretedFunction.__call__

    def launch_afresh(kernel, *args, **kwargs):
        patched_modules.clear()
        return launch(kernel, *args, **kwargs)

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch_afresh)
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
