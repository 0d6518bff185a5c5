"""With `debug=True`, subgraphs run as Python, line by line, from files that a debugger can stop in."""

import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from compile_engine.compiler.backends import TorchCompiler
from compile_engine.errors import CompileEngineError
from compile_engine.metadata.model_spec import Subgraph
from compile_engine.ops.torch_private import NO_GUARDS

_ASSIGNMENT = re.compile(r"^    (\w+) = .*$", re.MULTILINE)  # a line of an FX graph's code


class DebugCompiler(TorchCompiler):
    """This compiler is `torch.compile`'s eager back end, under depyf.

    The others compile the graph's lines away.
    """

    _options = NO_GUARDS  # else a step of one token would get a graph of its own, without the user's breakpoints

    def __init__(self, device: str, dump_dir: Path | None) -> None:
        super().__init__(device, "eager")
        self.description = "torch.compile's eager back end, under depyf"
        self._captured_forwards: list[Any] = []
        # The folder is always a fresh one, since depyf deletes files in the folder that it is
        # given.
        if dump_dir is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="compile_engine-debug-")
            self._folder = Path(self._temporary.name)
        else:
            self._folder = _new_subfolder(dump_dir)

    def _counting_backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        super()._counting_backend(graph, inputs)
        # depyf has moved this function's code into a file.
        self._captured_forwards.append(graph.forward)
        return graph.forward

    def _forward(self, subgraph: Subgraph) -> Callable[..., Any]:
        """Returns a function from a file in which each line names its origin.

        Dynamo quotes these lines in the graph that it captures.
        """
        graph = subgraph.to_graph(self._device)
        name = re.sub(r"\W+", "_", subgraph.title)
        code = _with_origins(graph.code, subgraph).replace("def forward(self, ", f"def {name}(")
        file = self._folder / f"source_of_{name}.py"
        file.write_text(code, encoding="utf-8")
        scope: dict[str, Any] = dict(graph.forward.__globals__) | {"__name__": name}
        exec(compile(file.read_text(encoding="utf-8"), file, "exec"), scope)
        return scope[name]

    def _warm_call(self, subgraph: Subgraph, compiled: Callable[..., Any], inputs: list[Tensor]) -> Sequence[Tensor]:
        import depyf

        if subgraph.title in self.files:
            return compiled(*inputs)
        with warnings.catch_warnings(action="ignore"), depyf.prepare_debug(str(self._folder)):
            outputs = super()._warm_call(subgraph, compiled, inputs)
        forward = self._captured_forwards.pop()
        self.files[subgraph.title] = Path(forward.__code__.co_filename)
        return outputs


def _new_subfolder(dump_dir: Path) -> Path:
    try:
        dump_dir.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="debug-", dir=dump_dir))
    except OSError as error:
        raise CompileEngineError(f"Cannot write the dump to {dump_dir}: {error.strerror}.") from None


def _with_origins(code: str, subgraph: Subgraph) -> str:
    """Ends each assignment in an FX graph's code with a comment that says where its node comes from."""
    origins = dict(zip(subgraph.names, subgraph.origins, strict=True))

    def annotate(assignment: re.Match[str]) -> str:
        statement = assignment[0].partition(";")[0]  # FX frees the dead values after a semicolon
        return f"{statement}  # {origins.get(assignment[1], '')}"

    return _ASSIGNMENT.sub(annotate, code)
