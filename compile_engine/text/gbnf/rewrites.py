"""This module rewrites two common forms in which each character costs an Earley parser as much as all before it."""

from compile_engine.text.gbnf.nodes import Choice, Node, Repeat, Rule, Sequence, postorder

_MAX_DEPTH = 8  # A rewrite looks into groups that are nested this deep.


def simplify(root: Node) -> None:
    """Rewrites the graph in place. Each node keeps its language."""
    for node in postorder(root):
        if isinstance(node, Rule):
            _unroll_tail_recursion(node)
    for node in postorder(root):
        if isinstance(node, Repeat) and node.max_count is None and node.min_count <= 1:
            node.items = [_without_repetition(node.items[0], {}, _MAX_DEPTH)]


def _without_repetition(node: Node, rewritten: dict[Node, Node], depth: int) -> Node:
    """Rewrites the item of an unbounded repetition, so that `(a+ | b)*` becomes the unambiguous `(a | b)*`."""
    if node in rewritten or not depth:
        return rewritten.get(node, node)
    rewritten[node] = node
    if isinstance(node, Repeat) and node.min_count <= 1:
        item = _without_repetition(node.items[0], rewritten, depth - 1)
        rewritten[node] = item if node.min_count else Choice([item, Sequence()])
    elif isinstance(node, Choice):
        items = [_without_repetition(item, rewritten, depth - 1) for item in node.items]
        if items != node.items:
            rewritten[node] = Choice(items)
    return rewritten[node]


def _unroll_tail_recursion(rule: Rule) -> None:
    """Turns `rule ::= a rule | b` into `rule ::= a* b`."""
    loops, exits = _split_at_tail(rule.items, rule, _MAX_DEPTH)
    if loops and exits:
        repeated = Repeat([Choice(loops)], min_count=0, max_count=None)
        rule.items = [Sequence([repeated, Choice(exits)])]


def _split_at_tail(alternatives: list[Node], rule: Node, depth: int) -> tuple[list[Node], list[Node]]:
    """Returns what comes before the rule in those alternatives that end with it, and the other alternatives."""
    loops: list[Node] = []
    exits: list[Node] = []
    for node in alternatives:
        if node is rule:
            loops.append(Sequence())
            continue
        if not depth:
            exits.append(node)
            continue
        head, tails = _head_and_tails(node)
        inner_loops, inner_exits = _split_at_tail(tails, rule, depth - 1)
        if not inner_loops:
            exits.append(node)
            continue
        loops.append(Sequence([*head, Choice(inner_loops)]))
        if inner_exits:
            exits.append(Sequence([*head, Choice(inner_exits)]))
    return loops, exits


def _head_and_tails(node: Node) -> tuple[list[Node], list[Node]]:
    """Returns the items that a node begins with, and those of which one ends it.

    It does not look into other rules.
    """
    if isinstance(node, Sequence):
        return node.items[:-1], node.items[-1:]
    if isinstance(node, Repeat) and (node.min_count, node.max_count) == (0, 1):
        return [], [*node.items, Sequence()]
    if isinstance(node, Choice) and not isinstance(node, Rule):
        return [], node.items
    return [], []
