"""Column titles, and what they and the values under them say about the columns."""

import re
import shlex
from collections import Counter
from itertools import pairwise, permutations, product
from typing import NamedTuple

Table = list[list[str]]

_CHILD = {"child", "children", "hyponym", "subclass", "subcategory", "narrower", "descendant"}
_PARENT = {"parent", "parents", "hypernym", "superclass", "supercategory", "broader", "ancestor"}
_NODE = {"id", "name", "node", "label", "item", "term", "concept", "category", "class", "code"}
WEIGHT = {"weight", "weights", "edgeweight"}
_ENDS = [("id1", "id2"), ("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2")]
WORDS = _CHILD | _PARENT | _NODE | WEIGHT | {title for ends in _ENDS for title in ends}
is_number = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?").fullmatch


class Columns(NamedTuple):
    child: int
    parent: int
    weight: int | None = None
    settled: bool = False
    """Whether the header or the user said which is the child. `source,target` does not."""

    def flag(self, shift: int = 0) -> str:
        """Return the flag that chooses these columns, or those `shift` places to the right."""
        return "--columns " + ",".join(str(place + shift + 1) for place in self[:3] if place is not None)


def key(cell: str) -> str:
    """Normalise a title, so that `Parent_ID` and `#parent name` both become `parent`."""
    return re.sub(r"(?<=.)(nodeid|id|name|node)$", "", re.sub(r'^[#%]+|[\s_"-]', "", cell.casefold()))


def values(table: Table, column: int) -> set[str]:
    """Return the names in a column. pandas writes 7 as 7.0 in one with gaps."""
    return {cell.removesuffix(".0") for row in table for cell in row[column : column + 1] if cell}


def titled(header: list[str], body: Table, loosely: bool = False) -> Columns | None:
    """Return the columns that a header names, if it is a known one. `loosely`, a title like `Parent SKU` is enough."""
    keys = list(map(key, header))

    def under(words: set[str]) -> list[int]:
        return [place for place, word in enumerate(keys) if word in words]

    weight = next(iter(under(WEIGHT)), None)
    if any(map(is_number, header)):
        return None
    parents = under(_PARENT)
    if loosely and not parents:
        parents = under({word for word in keys if re.fullmatch(r"parent\w*", word)})
    children, ids = under(_CHILD), [place for place, cell in enumerate(header) if cell.lower().endswith("id")]
    known = {*under(_NODE), *ids} - {*parents}
    if children and not parents and len(under(_NODE)) == 1:
        parents = under(_NODE)
    elif parents and not children and (loosely or under(_NODE)):
        most = max((len(values(body, place)) for place in known), default=0)
        others = [place for place, word in enumerate(keys) if word and place not in (*parents, weight)]
        children = [place for place in others if place in known or len(values(body, place)) >= most]

    def fit(pair: tuple[int, int]) -> tuple[int, ...]:
        """Score a (child, parent) pair of columns. The child's holds the parents' names, whatever its title."""
        own, named = values(body, pair[0]), values(body, pair[1])
        alike = all(map(is_number, own)) == all(map(is_number, named))
        return len(own & named) * (1 + (pair[0] in known)), pair[0] in known, alike, len(own), pair[0] in ids

    if children and parents:
        return Columns(*max(product(children, parents), key=fit), weight, settled=True)
    ends = ((keys.index(start), keys.index(end)) for start, end in _ENDS if start in keys and end in keys)
    return next((Columns(*pair, weight) for pair in ends), None)


def rival(header: list[str], body: Table, columns: Columns) -> int | None:
    """Return a column whose title and values make it as good a child as the chosen one, but with other names."""
    own, named = values(body, columns.child), values(body, columns.parent)
    for place, title in enumerate(header):
        names = values(body, place)
        alike = {key(title), key(header[columns.child])} <= _NODE - {"id"} and 2 * len(names) > len(own)
        if alike and place != columns.parent and names != own and len(names & named) == len(own & named):
            return place
    return None


def relation_column(table: Table) -> int:
    """Return which of a triple's three columns has the fewest different values."""
    return min((1, 2, 0), key=lambda column: len(values(table, column)))


def are_levels(table: Table, width: int) -> bool:
    """Return whether each column seems to hold one level of a hierarchy, from the root on the left."""

    def refines(upper: int, lower: int) -> bool:
        above, below = values(table, upper), values(table, lower)
        links = {(row[upper], row[lower]) for row in table if any(row[lower : lower + 1])}
        # A few names, such as "Other", may stand under several parents.
        is_tree = len(above) < len(below) and len(links) <= 1.25 * len(below)
        return is_tree and 2 * len(above & below) < len(above) and not all(map(is_number, below))

    return width > 2 and all(refines(*columns) for columns in pairwise(range(width)))


def suggest(table: Table, width: int) -> str:
    """Return the flags that would read the likeliest graph: that of the two columns which share the most names."""
    names = [values(table, column) for column in range(min(width, 30))]
    shared = {pair: len(names[pair[0]] & names[pair[1]]) for pair in permutations(range(len(names)), 2)}
    # Where no names are shared it is the first two columns. Either way there are more children than parents.
    pairs = shared if any(shared.values()) else [(0, 1), (1, 0)]
    pair = max(pairs, key=lambda pair: (shared[pair], len(names[pair[0]])))
    flags, column = Columns(*pair).flag(), relation_column(table)
    kinds = Counter(cell for row in table for cell in row[column : column + 1] if cell)
    few = 0 < 2 * len(kinds) <= len(table) and not any(map(is_number, kinds))
    if width not in (3, 4) or column in pair or not few:
        return flags
    relations = " or ".join(f"--relation {shlex.quote(kind)}" for kind, _ in kinds.most_common(12))
    return f"{flags} for all rows, or {relations} for those of one relation"
