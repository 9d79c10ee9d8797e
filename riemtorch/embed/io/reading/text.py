"""From a path to bytes of a checked size, and from those to lines of text."""

import codecs
import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading import limits

_BOMS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class Text:
    """An open file that can be read more than once."""

    def __init__(self, name: str, file: Any, encoding: str | None = None) -> None:
        self.name, stored = name, file.seek(0, os.SEEK_END)
        limits.check(stored, limits.MOST_BYTES, "bytes", name)
        self._file = file
        self.gzip = self.bytes().read(2) == b"\x1f\x8b"
        if self.gzip:
            self._file = gzip.GzipFile(fileobj=self.bytes(), mode="rb")
        self.size = lines = 0
        for chunk in iter(partial(self.bytes().read, 1 << 20), b""):
            self.size, lines = self.size + len(chunk), lines + chunk.count(b"\n")
            limits.check_expansion(stored, self.size, name)
            limits.check(lines, limits.MOST_EDGES, "lines", name)
        self.head = self.bytes().read(64)
        marked = (codec for boms, codec in _BOMS.items() if self.head.startswith(boms))
        self.encoding = encoding or next(marked, "utf-8")

    def bytes(self) -> Any:
        self._file.seek(0)
        return self._file

    def characters(self) -> io.TextIOWrapper:
        return _NonClosingWrapper(self.bytes(), self.encoding)

    def lines(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """Yield each line after the first `skip`, with its number from 1."""
        longest = limits.LONGEST_LINE
        for number, line in enumerate(iter(partial(self.characters().readline, longest + 1), ""), start=1):
            if "\0" in line:
                advice = "save the edges as CSV, or, for UTF-16 with no BOM, pass --encoding utf-16-le"
                raise self.error(number, f"a NUL byte, so this is not plain text; {advice}")
            if len(line) > longest and line[-1] != "\n":
                raise self.error(number, f"longer than the limit of {longest:,} characters")
            if number > skip:
                yield number, line.lstrip("\ufeff")  # files that were joined have a BOM in the middle

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.name}, line {number}: {message}")


class _NonClosingWrapper(io.TextIOWrapper):
    def close(self) -> None:
        """Leave the underlying bytes open for the next pass."""


@contextmanager
def open_text(path: str | os.PathLike[str], encoding: str | None) -> Iterator[Text]:
    name = "standard input" if path == "-" else os.fspath(path)
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path == "-" or not os.path.isfile(path):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while chunk := pipe.read(1 << 20):
                    limits.check(file.tell() + len(chunk), limits.MOST_BYTES, "bytes", name)
                    file.write(chunk)
            yield Text(name, file, encoding)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}): fetch or compress it again") from None
    except UnicodeError as error:
        raise InputError(
            f"{name} cannot be decoded ({error}): name its encoding with --encoding (encoding=), such as cp1252 "
            "for Western Europe, cp1250 for Central Europe, cp1251 for Cyrillic or cp932 for Japanese"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
