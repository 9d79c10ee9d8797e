"""Edge files to read, and a user who follows the advice in a message."""

import argparse
import re
import shlex

import pytest

from riemtorch.cli import arguments as cli_arguments
from riemtorch.cli import source
from riemtorch.embed import InputError

EDGES = [("dog", "mammal"), ("cat", "mammal"), ("mammal", "animal"), ("bird", "animal")]


def named(edges):
    weights = [None] * len(edges.pairs) if edges.weights is None else edges.weights
    return {(edges.names[c], edges.names[p]): w for (c, p), w in zip(edges.pairs, weights, strict=True)}


def parse(*arguments, required=True):
    parser = argparse.ArgumentParser()
    cli_arguments.source(parser, required)
    return parser.parse_args(map(str, arguments))


def command(*arguments):
    said = []
    edges, facts = source.read(parse(*arguments), said.append, undirected=False)
    return edges, facts, "\n".join(said)


TREE = [(str(node), str((node + 1) // 3)) for node in range(2, 31)]


def advised(*arguments):
    """The flags that the refusal spells out, in its order."""
    with pytest.raises(InputError) as error:
        command(*arguments)
    valued = "columns|relation|skip-rows|delimiter|sheet|input-format"
    flags = rf"(?:--header |--skip-rows \d+ )?--(?:{valued}) (?:'.*?'|[^\s;]+)|--[a-z-]+"
    return [shlex.split(flag) for flag in re.findall(flags, str(error.value))]
