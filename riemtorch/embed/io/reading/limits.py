"""The largest input that is read."""

from riemtorch.embed.errors import InputError

MOST_NODES = 50_000_000
MOST_EDGES = 100_000_000  # and lines of a file
MOST_BYTES = 4_000_000_000  # of a file, also after decompression
MOST_PARSED_BYTES = 500_000_000  # of a format that is parsed in memory, at many times its size
MOST_SHEET_ROWS = 1_048_576  # as in Excel
LONGEST_LINE = 65_536
LONGEST_NAME = 1_000
MOST_EXPANSION = 250  # by gzip or zip, which shrink real edge lists 3 to 50 times
FREE_EXPANSION = 10_000_000  # so many bytes pass whatever they expanded from


def check(count: int, limit: int, things: str, where: str) -> None:
    if count > limit:
        raise InputError(f"{where} has more than {limit:,} {things}, which is the limit: use less input")


def check_expansion(stored: int, size: int, where: str) -> None:
    check(size, MOST_BYTES, "bytes", where)
    if size > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise InputError(
            f"{where} expands more than {MOST_EXPANSION} times, which is the limit: pass the edges as plain text"
        )
