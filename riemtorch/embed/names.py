"""Find a node by its name, and show a name safely."""

import re
from difflib import SequenceMatcher

import numpy as np

from riemtorch.embed.errors import InputError

# Characters that control a terminal, reorder the text around them, or are illegal in XML.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_WORD = re.compile(r"[^\W_]+")
_MOST_SUGGESTIONS = 5
_SHORTLIST = 1000
_LEAST_LIKENESS = 0.65


def printable(name: str) -> str:
    r"""Return the name, with control characters spelt out as in Python: \n, \x1b."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], name)


def row_of(names: list[str], name: str) -> int:
    try:
        return names.index(name)
    except ValueError:
        pass
    if not isinstance(name, str):
        raise InputError(f"names are text: pass {str(name)!r}, not {name!r}")
    if close := _close_names(names, name):
        remedy = f"did you mean {', '.join(map(repr, close))}?"
    else:
        remedy = f"none is close, and the model's names look like {', '.join(map(repr, names[:3]))}"
    raise InputError(f"no node is named {name!r}: {remedy}")


def rows_of(names: list[str], known: list[str]) -> np.ndarray:
    """Return the rows that a graph's names have among a model's."""
    if names == known:
        return np.arange(len(names), dtype=np.int32)
    index = {name: row for row, name in enumerate(known)}
    if missing := [name for name in names if name not in index]:
        raise InputError(
            f"the model lacks {len(missing):,} of the graph's {len(names):,} nodes, such as {missing[0]!r}: "
            "score it on edges between the nodes that it was trained on"
        )
    return np.array([index[name] for name in names], np.int32)


def _close_names(names: list[str], name: str) -> list[str]:
    wanted = name.casefold()[:200]
    rated = [
        (_likeness(wanted, names[row].casefold()[:200]), names[row]) for row in _shortlist(names, wanted)
    ]
    rated.sort(key=lambda pair: (-pair[0], len(pair[1]), pair[1]))
    least = max(_LEAST_LIKENESS, rated[0][0] - 0.15)
    return [close for likeness, close in rated[:_MOST_SUGGESTIONS] if likeness >= least]


def _likeness(wanted: str, name: str) -> float:
    """Return a similarity, 1 for the same text. First words count nearly in full, so `dog` finds `dog.n.01`."""
    ends = [word.end() for word in _WORD.finditer(name)]
    head = name[: min(ends, key=lambda end: abs(end - len(wanted)), default=0)]
    return max(
        _overlap(wanted, name),
        0.95 * _overlap(wanted, head),
        0.8 * name.startswith(wanted),
        0.7 * (wanted in name),
    )


def _overlap(first: str, second: str) -> float:
    matcher = SequenceMatcher(None, first, second, autojunk=False)
    # The second ratio ignores the order of the letters, which forgives two that are swapped.
    return (matcher.ratio() + matcher.quick_ratio()) / 2


def _shortlist(names: list[str], wanted: str) -> np.ndarray:
    """Return the rows that share the most letter pairs with `wanted`, since difflib is too slow to try all."""
    pairs, starts = _letter_pairs(names)
    wanted_pairs = np.unique(_letter_pairs([wanted[:31]])[0])[:32]
    bit_of = np.zeros(1 << 16, np.uint32)
    bit_of[wanted_pairs] = 1 << np.arange(len(wanted_pairs), dtype=np.uint32)
    found = np.bitwise_or.reduceat(bit_of[pairs], starts)
    shared = np.unpackbits(found.view(np.uint8)).reshape(len(names), -1).sum(1, dtype=np.int64)
    lengths = np.diff(starts, append=len(pairs))
    return np.argsort(0.05 * lengths - shared, kind="stable")[:_SHORTLIST]


def _letter_pairs(names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return a code for each unordered pair of adjacent bytes, and where each name's codes start."""
    text = "\0".join(["", *(name.replace("\0", " ") for name in names), ""]).casefold()
    letters = np.frombuffer(text.encode(errors="replace"), np.uint8).astype(np.uint16)
    starts = np.flatnonzero(letters[:-1] == 0)
    # Punctuation ends a word, as the end of the name does.
    folded = np.array([byte * (byte > 127 or chr(byte).isalnum()) for byte in range(256)], np.uint16)[letters]
    return np.minimum(folded[:-1], folded[1:]) << 8 | np.maximum(folded[:-1], folded[1:]), starts
