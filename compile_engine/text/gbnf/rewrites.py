"""Rewrites two common forms with which each character would cost an Earley parser as much as all before it."""

from compile_engine.text.gbnf.nodes import Choice, Node, Repeat, Rule, Sequence, postorder

_MAX_DEPTH = 8  # of the groups that a rewrite looks into


def simplify(root: Node) -> None:
    """Changes the graph in place. Each node keeps its language."""
    for node in postorder(root):
        if isinstance(node, Rule):
            _unroll_tail_recursion(node)
    for node in postorder(root):
        if isinstance(node, Repeat) and node.most is None and node.least <= 1:
            node.items = [_without_repetition(node.items[0], {}, _MAX_DEPTH)]


def _without_repetition(node: Node, known: dict[Node, Node], depth: int) -> Node:
    """For the item of a repetition without bound: turns `(a+ | b)*` into `(a | b)*`, which is not ambiguous."""
    if node in known or not depth:
        return known.get(node, node)
    known[node] = node
    if isinstance(node, Repeat) and node.least <= 1:
        item = _without_repetition(node.items[0], known, depth - 1)
        known[node] = item if node.least else Choice([item, Sequence()])
    elif isinstance(node, Choice):
        items = [_without_repetition(item, known, depth - 1) for item in node.items]
        if items != node.items:
            known[node] = Choice(items)
    return known[node]


def _unroll_tail_recursion(rule: Rule) -> None:
    """Turns `rule ::= a rule | b` into `rule ::= a* b`."""
    loops, exits = _split_at_tail(rule.items, rule, _MAX_DEPTH)
    if loops and exits:
        rule.items = [Sequence([Repeat([Choice(loops)], least=0, most=None), Choice(exits)])]


def _split_at_tail(alternatives: list[Node], rule: Node, depth: int) -> tuple[list[Node], list[Node]]:
    """Returns what comes before the rule in those alternatives that end with it, and the other alternatives."""
    loops: list[Node] = []
    exits: list[Node] = []
    for node in alternatives:
        if node is rule:
            loops.append(Sequence())
            continue
        head, tails = _head_and_tails(node)
        inner_loops, inner_exits = _split_at_tail(tails, rule, depth - 1) if depth else ([], [])
        if not inner_loops:
            exits.append(node)
            continue
        loops.append(Sequence([*head, Choice(inner_loops)]))
        if inner_exits:
            exits.append(Sequence([*head, Choice(inner_exits)]))
    return loops, exits


def _head_and_tails(node: Node) -> tuple[list[Node], list[Node]]:
    """Returns the items that a node begins with, and those of which one ends it. It does not look into other rules."""
    if isinstance(node, Sequence):
        return node.items[:-1], node.items[-1:]
    if isinstance(node, Repeat) and (node.least, node.most) == (0, 1):
        return [], [*node.items, Sequence()]
    if isinstance(node, Choice) and not isinstance(node, Rule):
        return [], node.items
    return [], []
