"""This module finds the manual's pages and their code blocks, and says which blocks cannot run in a test."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

# A shell command runs unless it begins with one of these.
COMMANDS_NOT_RUN = {
    "pip install": "It would change the tests' environment. tests/test_install.py installs the package.",
    "docker": "It needs a Docker daemon and a registry.",
    "claude": "It needs Claude Code.",
    "compile-engine serve meta-llama/Llama-3.1-70B-Instruct": "It needs a cluster with 8 GPUs.",
    "compile-engine serve deepseek-ai/DeepSeek-V3": "It needs a cluster with 16 GPUs.",
}
LANGUAGES_NOT_RUN = {
    "dockerfile": "It needs a Docker daemon and a registry.",
    "toml": "It configures Codex.",
    "text": "It is a diagram or a sketch.",
}

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_SAVE_AS = re.compile(r"[Ss]ave\s+(?:this|it)\s+as\s+`([\w.]+)`:\s*$")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    file_name: str | None  # set if the sentence before the block tells the reader to save it

    @property
    def commands(self):
        """Returns the shell commands of a shell block or a Dockerfile, each on one line."""
        lines = self.code.replace("\\\n", " ").splitlines()
        if self.language == "dockerfile":
            return [line.removeprefix("RUN ") for line in lines if line.startswith("RUN ")]
        return [line for line in lines if self.language == "sh" and words_of(line)]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return _FENCE.sub("", text_of(page))


def blocks_of(page):
    text = text_of(page)
    blocks = []
    for fence in _FENCE.finditer(text):
        save_as = _SAVE_AS.search(text[: fence.start()][-200:])
        blocks.append(Block(language=fence[2], code=fence[3], file_name=save_as and save_as[1]))
    return blocks


def words_of(command):
    return shlex.split(command, comments=True)


def can_run(command):
    return not command.startswith(tuple(COMMANDS_NOT_RUN))


def promised_output(code):
    """Returns the texts that the code's `# prints:` comments say it prints."""
    return re.findall(r"# prints: (.*)", code)
