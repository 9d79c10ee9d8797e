"""Column titles, and what they say about the columns."""

import re
from typing import NamedTuple

from riemtorch.embed.io.reading.cells import looks_numeric

_CHILD = {"child", "children", "hyponym", "subclass", "subcategory", "narrower", "descendant"}
_PARENT = {"parent", "parents", "hypernym", "superclass", "supercategory", "broader", "ancestor"}
_NODE = {"id", "name", "node", "label", "item", "term", "concept", "category", "class", "code"}
_WEIGHT = {"weight", "weights", "edgeweight"}
_ENDS = [("id1", "id2"), ("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2")]
_WORDS = _CHILD | _PARENT | _NODE | _WEIGHT | {title for ends in _ENDS for title in ends}
_SUFFIX = re.compile(r"(?<=.)(nodeid|id|name|node)$")


class Columns(NamedTuple):
    child: int
    parent: int
    weight: int | None = None
    settled: bool = False
    """Whether the header or the user said which is the child. `source,target` does not."""


def columns_titled(cells: list[str]) -> Columns | None:
    """The columns that a header names, or None if this is no header that is known."""
    if any(map(looks_numeric, cells)):
        return None
    keys = [_key(cell) for cell in cells]

    def only(titles: set[str]) -> int | None:
        found = [column for column, key in enumerate(keys) if key in titles]
        return found[0] if len(found) == 1 else None

    sides = [(_CHILD, _PARENT), (_NODE, _PARENT), (_CHILD, _NODE), *(({a}, {b}) for a, b in _ENDS)]
    for children, parents in sides:
        child, parent = only(children), only(parents)
        if child is not None and parent is not None:
            return Columns(child, parent, only(_WEIGHT), children is _CHILD or parents is _PARENT)
    return None


def is_title(cell: str) -> bool:
    return _key(cell) in _WORDS


def is_weight_title(cell: str) -> bool:
    return _key(cell) in _WEIGHT


def is_numbered(cell: str) -> bool:
    """Such as `id1` or `node_2`, which name nodes as well as columns."""
    return bool(re.fullmatch(r"(id|node)\d+", _key(cell)))


def _key(cell: str) -> str:
    """`Parent_ID` and `parent name` are `parent`."""
    return _SUFFIX.sub("", re.sub(r"[\s_-]", "", cell.casefold()))
