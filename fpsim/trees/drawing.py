"""Trees as text and as Graphviz."""

from __future__ import annotations

from fpsim.trees.chains import Chain, chains_of
from fpsim.trees.structure import Structure

_DEEPEST_INDENT = 120


def term_list(leaves: list[int], letter: str = "x", joint: str = ", ") -> str:
    """Terms by name, with an evenly spaced run shortened, and a long uneven one counted."""
    if len(leaves) <= 4:
        return joint.join(f"{letter}{leaf}" for leaf in leaves)
    step = leaves[1] - leaves[0]
    if leaves == list(range(leaves[0], leaves[-1] + step, step)):
        return joint.join([f"{letter}{leaves[0]}", f"{letter}{leaves[1]}", "...", f"{letter}{leaves[-1]}"])
    return f"{len(leaves):,} terms from {letter}{leaves[0]} to {letter}{leaves[-1]}"


def _notes(chain: Chain) -> str:
    notes = []
    if chain.fused:
        notes.append("fused")
    if chain.format is not None:
        notes.append(f"in {chain.format}")
    if chain.flushing:
        notes.append("flushes subnormals")
    if len(chain.operands) > 2 and not chain.binary:
        notes.append("rounded once")
    return f"  [{', '.join(notes)}]" if notes else ""


def _runs(operands: list[int], n: int) -> list[list[int]]:
    """Operands in order, with evenly spaced leaves gathered. Each node stands alone."""
    runs: list[list[int]] = []
    for operand in operands:
        run = runs[-1] if runs else [n]
        if max(operand, run[-1]) < n and (len(run) < 2 or operand - run[-1] == run[1] - run[0]):
            run.append(operand)
        else:
            runs.append([operand])
    return runs


def outline(tree: Structure) -> str:
    """Each "+" adds the lines under it from top to bottom, and each line adds from left to right."""
    letter = "p" if tree.op == "dot" else "x"
    if not tree.nodes:
        return f"{letter}0" if tree.n else "0"
    chains = chains_of(tree, tree.op == "dot")
    lines = []
    # Each entry is a line to draw: its operands, its branch, the indent of its children, and a leading word.
    pending = [([tree.root], "", "", "")]
    while pending:
        run, branch, indent, sign = pending.pop()
        if run[0] < tree.n:
            lines.append(branch + sign + term_list(run, letter, " + "))
            continue
        chain = chains[run[0]]
        runs = _runs(chain.operands, tree.n)
        if len(runs) == 1 and runs[0][0] < tree.n:
            lines.append(f"{branch}{sign}({term_list(runs[0], letter, ' + ')}){_notes(chain)}")
            continue
        lines.append(branch + sign + ("round" if len(chain.operands) == 1 else "+") + _notes(chain))
        indent = indent[:_DEEPEST_INDENT]
        for i, part in reversed(list(enumerate(runs))):
            last = i == len(runs) - 1
            pending.append(
                (part, indent + ("`- " if last else "|- "), indent + ("   " if last else "|  "), "then " * (i > 0))
            )
    return "\n".join(lines)


def _label(text: str) -> str:
    """Any text as a quoted Graphviz string that shows as itself."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    return '"' + plain.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'


def graphviz(tree: Structure) -> str:
    """A digraph with the root on top. A dashed edge is a fused product."""
    letter = "p" if tree.op == "dot" else "x"
    lines = ["digraph tree {", f"  label={_label(tree.source)};", "  rankdir=BT;", "  node [shape=circle];"]
    lines += [f'  {leaf} [label="{letter}{leaf}", shape=box];' for leaf in range(tree.n)]
    for node, children in enumerate(tree.nodes, tree.n):
        text = ("+" if len(children) > 1 else "round") + (f" {tree.wide[node]}" if node in tree.wide else "")
        lines.append(f"  {node} [label={_label(text)}];")
        for child in children:
            lines.append(f"  {child} -> {node}{' [style=dashed]' if tree.op == 'dot' and child in tree.fused else ''};")
    return "\n".join([*lines, "}"]) + "\n"
