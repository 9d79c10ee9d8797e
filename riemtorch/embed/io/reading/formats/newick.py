"""Newick trees. The parser has no recursion, since real trees are thousands of levels deep.

Biopython's would misread with no error: it takes `Homo sapiens` for `sapiens`, and `a:[&rate=1]5` for a node `5`.
"""

import math
import re
from collections import Counter

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading import limits
from riemtorch.embed.io.reading.collecting import Collector
from riemtorch.embed.io.reading.formats.libraries import parsing
from riemtorch.embed.io.reading.options import ReadingOptions
from riemtorch.embed.io.reading.report import Reading
from riemtorch.embed.io.reading.text import Text

_TOKEN = re.compile(
    r"\[[^\[\]]*+\]|'(?:[^']|'')*+'|:\s*(?:\[[^\[\]]*+\])?[^(),;\[]*|[^(),:;\[\s][^(),:;\[]*|\S"
)


def read_newick(text: Text, options: ReadingOptions) -> Reading:
    options.allow("Newick", "encoding")
    limits.check(text.size, limits.MOST_PARSED_BYTES, "bytes", text.name)
    with parsing(text.name, "Newick"):
        parents, labels, lengths = _parse(text.characters().read().lstrip("\ufeff"))
    reading = Reading(text.name, Collector(f"{text.name}, node"), ["Newick"])
    uses, names = Counter(labels), list(labels)
    for node, label in enumerate(labels):
        if not label or uses[label] > 1:  # support values repeat
            names[node] = f"{label or 'clade'}_{node + 1}"
            while names[node] in uses:
                names[node] += "_"
    reading.note(
        "numbered", sum(name not in uses for name in names), "node (with no label or a repeated one)"
    )
    shortest = min((length for length in lengths[1:] if length > 0), default=0)
    weighted = options.lengths and shortest > 0
    if weighted and any(map(math.isnan, lengths[1:])):
        raise InputError(
            f"{text.name} gives only some branches a length: fill them in, or leave out --lengths"
        )
    if weighted and min(lengths[1:]) <= 0:  # a weight of 0 would cut the tree
        reading.notes.append(f"gave branches of no positive length the shortest one, {shortest:g}")
    if shortest and not weighted:
        reading.notes.append("left out the branch lengths, which --lengths reads")
    for node in range(1, len(names)):
        reading.edges.add(
            names[node], names[parents[node]], max(lengths[node], shortest) if weighted else None, node
        )
    return reading


def _parse(source: str) -> tuple[list[int], list[str], list[float]]:
    """Return the parent, label and branch length of each node, from the root on."""
    parents, labels, lengths, node, last = [-1], [""], [math.nan], 0, ","
    for match in _TOKEN.finditer(source):
        token = match[0].strip()
        if token[0] == "[" and len(token) > 1:
            continue
        if last == ";":
            raise ValueError("it holds more than one tree")
        if (token == "(" and last in "(,") or (token == "," and node):
            parents.append(node if token == "(" else parents[node])
            labels.append("")
            lengths.append(math.nan)
            node = len(labels) - 1
            limits.check(len(labels), limits.MOST_NODES, "nodes", "the tree")
        elif token == ")" and node:
            node = parents[node]
        elif token[0] == ":":
            lengths[node] = float(token[1:].rpartition("]")[2])
        elif token not in "(),;[" and last in "(),":
            labels[node] = token[1:-1].replace("''", "'") if token[0] == token[-1] == "'" else token
        elif token != ";" or node:
            raise ValueError(f"{token[:40]!r} is out of place at character {match.start() + 1:,}")
        last = token[0]
    if node:
        raise ValueError("a bracket does not close")
    return parents, labels, lengths
