"""The text of `fpsim reveal`."""

from __future__ import annotations

from collections.abc import Sequence

from fpsim.report.formatting import labelled, paragraph, plural
from fpsim.trees.tree import Tree

_OUTLINE_LINES = 40


def tree_text(tree: Tree, known: Sequence[str] = (), full: bool = False) -> str:
    """A tree's outline, and what is known about it."""
    outline = tree.to_text().splitlines()
    if len(outline) > _OUTLINE_LINES and not full:
        outline[_OUTLINE_LINES:] = [f"... {len(outline) - _OUTLINE_LINES:,} more lines; --full or to_text() shows them"]
    rows = [("depth", plural(tree.depth, "addition"))]
    if tree.op == "dot":
        rows.append(("fused", f"{len(tree.fused):,} of {plural(tree.n, 'product')}"))
    if tree.wide:
        formats = ", ".join(sorted({str(fmt) for fmt in tree.wide.values()}))
        rows.append(("wider", f"{plural(len(tree.wide), 'addition')} in {formats}"))
    if tree.confirmed:
        rows.append(("confirmed", f"replay equals the function on {tree.confirmed} of {tree.confirmed} random inputs"))
    if known:
        rows.append(("same tree as", ", ".join(known)))
    source = f"{tree.source}: " if tree.source else ""
    title = f"{source}a {'dot product' if tree.op == 'dot' else 'sum'} of {plural(tree.n, 'term')} in {tree.format}"
    return "\n".join([*paragraph(title), "", *outline, "", *labelled(rows)])
