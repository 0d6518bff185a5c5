"""The report in a real browser. It needs Chromium: Debian's `chromium` package, or `playwright install chromium`."""

import shutil

import pytest

import compile_engine
from tests.models import tiny
from tests.passes.graphs import PASSES
from tests.peft_adapters import save_adapter

NAME = "<img src=x onerror=console.error(1)>"


@pytest.mark.slow
def test_clicking_through_the_report(llama_folder, tmp_path):
    from playwright.sync_api import sync_playwright

    adapters = {NAME: save_adapter(tiny("llama"), tmp_path / "adapter")}
    with compile_engine.load(llama_folder, dump_dir=tmp_path, adapters=adapters) as engine:
        (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{engine.explain()._repr_html_()}")
    problems, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "index.html").as_uri())
        for name in ["trace", *(each.__name__ for each in PASSES), "Kernels", "Memory", "Rotary tables"]:
            page.locator("nav").get_by_text(name, exact=True).click()
            assert page.locator("section:visible h2").all_inner_texts() == [name]
            if name == "rotation":
                assert page.locator("section:visible svg .added").get_by_text("+ batched_rotary").count() == 2
        assert NAME in page.locator("section:visible").inner_text()
        assert requests == [(tmp_path / "index.html").as_uri()]
        page.goto((tmp_path / "cell.html").as_uri())
        frame = page.frame_locator("iframe")
        frame.locator("nav").get_by_text("Memory").click()
        assert "KV pool" in frame.locator("section:visible").inner_text()
    assert problems == []
