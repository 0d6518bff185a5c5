import dataclasses

import pytest

from compile_engine.compiler.saved_trace import restore_trace, save_trace
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.history import History
from compile_engine.passes.pipeline import EARLY, build_pipeline, run_passes
from tests.models import save_tiny, tiny
from tests.passes.graphs import PASSES, TARGET, traced


@pytest.fixture(scope="session")
def one_layer_folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def two_layer_folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("two_layers"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def graph_before():
    """Gives a new graph of a one-layer model, as the named pass gets it. Each model is traced once."""
    traces = {}

    def build(graph_pass, model_type="llama", **target_settings):
        if model_type not in traces:
            graph = traced(tiny(model_type, num_hidden_layers=1))
            run_passes(graph, [step for step in PASSES if step in EARLY])
            traces[model_type] = save_trace(graph, History())
        graph = restore_trace(traces[model_type], History())
        target = dataclasses.replace(TARGET, **target_settings)
        info_of(graph).target = target
        later = [step for step in build_pipeline(target) if step not in EARLY]
        run_passes(graph, later[: later.index(graph_pass)])
        return graph

    return build
