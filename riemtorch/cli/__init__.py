"""The `riemtorch` command.

A subcommand is a function in `arguments.py`, and a module of that name with `run(options, say)`. `say` prints a
line for people, and `run` returns what `--json` prints for scripts.
"""

import functools
import importlib
import io
import json
import sys
from collections.abc import Sequence

from riemtorch.cli.arguments import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    from riemtorch.embed import InputError  # only now, since it loads SciPy and numba

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    say = functools.partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    try:
        result = importlib.import_module(f"riemtorch.cli.{options.module}").run(options, say)
    except (InputError, OSError) as error:
        print(f"riemtorch: error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("riemtorch: error: out of memory: try a smaller graph or --dim", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("riemtorch: interrupted", file=sys.stderr)
        return 130
    if options.json:
        print(json.dumps(result))
    return 0
