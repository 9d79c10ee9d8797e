"""What was read, as data and in words."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from riemtorch.embed.io.edge_list import EdgeList
from riemtorch.embed.io.reading.collecting import Collector


@dataclass
class Reading:
    """The edges of a source in its order, and what else its reader has to tell."""

    source: str
    edges: Collector
    form: list[str]
    settled: bool = True
    """Whether the format, the header or the user said which end is the child."""
    parent_first: bool = False
    undirected: bool = False
    """Whether the source itself says that its edges have no direction."""
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)

    def note(self, verb: str, number: int, thing: str) -> None:
        if number:
            self.notes.append(f"{verb} {count(number, thing)}")


def facts(reading: Reading, edges: EdgeList) -> dict[str, Any]:
    notes, index = list(reading.notes), reading.edges.index
    for name in index:  # two names may be one, mistyped
        plain = (name if name.isascii() else unicodedata.normalize("NFKC", name)).lower().rstrip(".")
        if plain != name and plain in index:
            notes.append(f"{name!r:.40} and {plain!r:.40} are different nodes")
            break
    return reading.layout | {
        "source": reading.source,
        "form": reading.form,
        "skipped": dict(+reading.skipped),
        "notes": notes,
        "nodes": len(edges.names),
        "edges": len(edges.pairs),
        "duplicates": edges.duplicates,
        "self_loops": edges.self_loops,
        "zero_weights": edges.zero_weights,
        "weighted": edges.weights is not None,
    }


def describe(read: dict[str, Any]) -> list[str]:
    """Return a line on the form of the file, and one on the graph."""
    dropped = {"duplicate": "duplicates", "self-loop": "self_loops", "zero-weight edge": "zero_weights"}
    form = ", ".join(read["form"]) + _listed("skipped", read["skipped"])
    graph = (
        f"{count(read['nodes'], 'node')} and {count(read['edges'], 'edge')}" + ", weighted" * read["weighted"]
    )
    graph += _listed("dropped", {thing: read[key] for thing, key in dropped.items()})
    return [f"{read['source']}: {form}", "; ".join([f"read {graph}", *read["notes"]])]


def count(number: int, thing: str) -> str:
    """Return a text such as "3 rows". The plural's s goes before a remark in brackets."""
    noun, bracket, remark = thing.partition(" (")
    return f"{number:,} {noun}{'s' * int(number != 1)}{bracket}{remark}"


def _listed(verb: str, things: dict[str, int]) -> str:
    listed = ", ".join(count(number, thing) for thing, number in things.items() if number)
    return listed and f"; {verb} {listed}"
