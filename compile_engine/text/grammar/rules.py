"""This module collects the rules of a Lark grammar while it is being written."""

from compile_engine.text.grammar.response_format import regex_rule
from compile_engine.text.parsing.marks import SPACE

# Given any amount of white space, a model may write it forever. It gets less where it is forced to
# call.
_LAZY_SPACE = r"(?: |\n{1,3}[ \t]{0,16})?"
_FORCED_SPACE = r"(?: |\n{1,3}|\n {4})?"


class Rules:
    """Rules holds a grammar's lines.

    It defines equal rules once, and each method returns a way to refer to one.
    """

    def __init__(self, is_lazy: bool = False) -> None:
        self.is_lazy = is_lazy  # The model has opened the call itself.
        self._space = _LAZY_SPACE if is_lazy else _FORCED_SPACE
        self._lines: list[str] = []
        self._num_names = 0
        self._rule_names: dict[tuple[str, str], str] = {}
        self._terminal_names: dict[str, str] = {}

    def new_name(self, prefix: str = "r") -> str:
        """Returns a name for a rule that `add_line` will define later, which may then refer to itself."""
        name = f"{prefix}{self._num_names}"
        self._num_names += 1
        return name

    def add_line(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def define(self, body: str, options: str = "") -> str:
        key = (body, options)
        if key not in self._rule_names:
            self._rule_names[key] = self.new_name()
            self.add_line(self._rule_names[key] + options, body)
        return self._rule_names[key]

    def define_shortest(self, body: str) -> str:
        """Defines a rule that ends as soon as it matches, which llguidance calls lazy."""
        return self.define(body, "[lazy]")

    def terminal(self, body: str) -> str:
        """Defines a single lexeme, whatever it is made of."""
        if body not in self._terminal_names:
            self._terminal_names[body] = self.new_name(prefix="T")
            self.add_line(self._terminal_names[body], body)
        return self._terminal_names[body]

    def regex(self, pattern: str) -> str:
        return regex_rule(pattern.replace(SPACE, self._space))

    def lark(self, alternatives: list[str]) -> str:
        """Returns the grammar's text, whose `start` rule has these alternatives."""
        return "\n".join([f"start: {' | '.join(alternatives)}", *self._lines])
