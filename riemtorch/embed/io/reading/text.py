"""From a path to lines of text, with the size checked before anything is kept."""

import codecs
import gzip
import io
import os
import re
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from riemtorch.embed.errors import InputError
from riemtorch.embed.io.reading import limits

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
_NAME_THE_ENCODING = "name its encoding with --encoding (encoding=)"


class Text:
    """A file that can be read more than once."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None) -> None:
        self.name, self._size = name, file.seek(0, os.SEEK_END)
        limits.check(self._size, limits.MOST_BYTES, "bytes", name)
        file.seek(0)
        self.gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._bytes: Any = gzip.GzipFile(fileobj=file, mode="rb") if self.gzip else file
        head = self._bytes.read(4)
        if head == b"PK\3\4":
            raise InputError(
                f"{name} is a zip archive, such as .xlsx or .npz, not text: save the edges as CSV"
            )
        declared = encoding or next((codec for bom, codec in _BOMS.items() if head.startswith(bom)), None)
        self.encoding = declared or "utf-8"
        bad_line, has_accents = self._survey()
        if bad_line and not declared and not has_accents:
            self.encoding = "windows-1252"
            bad_line, _ = self._survey()
        if bad_line:
            raise InputError(
                f"{name}, line {bad_line}: this is not {self.encoding} text; mend the line, or {_NAME_THE_ENCODING}"
            )

    def lines(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without the blank ones."""
        for number, line in enumerate(self._from_the_start(), start=1):
            line = line.rstrip().lstrip("\ufeff")  # files that were joined have a BOM in the middle
            if line and number > skip:
                yield number, line

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self.name}, line {number}: {message}")

    def _from_the_start(self) -> IO[str]:
        self._bytes.seek(0)
        return _BorrowingWrapper(self._bytes, self.encoding, errors="surrogateescape")

    def _survey(self) -> tuple[int, bool]:
        """The first line that does not decode (or 0), and whether anything but ASCII does."""
        stream = self._from_the_start()
        line, column, size, bad_line, has_accents = 1, 0, 0, 0, False
        while chunk := stream.read(limits.LONGEST_LINE):  # so only a line that spans chunks can be too long
            if (position := chunk.find("\0")) >= 0:
                raise self.error(
                    line + chunk.count("\n", 0, position),
                    "a NUL byte, so this is not plain text; save the edges as CSV, or, for UTF-16 with no BOM, "
                    "pass --encoding utf-16-le (encoding=)",
                )
            if not chunk.isascii():
                has_accents = has_accents or bool(_DECODED.search(chunk))
                if not bad_line and (match := _UNDECODED.search(chunk)):
                    bad_line = line + chunk.count("\n", 0, match.start())
            first, last = chunk.find("\n"), chunk.rfind("\n")
            column += len(chunk) if first < 0 else first
            if column > limits.LONGEST_LINE:
                raise self.error(
                    line,
                    f"longer than the limit of {limits.LONGEST_LINE:,} characters; write one edge a line",
                )
            column = column if last < 0 else len(chunk) - last - 1
            line, size = line + chunk.count("\n"), size + len(chunk)
            limits.check(line - 1, limits.MOST_EDGES, "lines", self.name)
            limits.check(size, limits.MOST_BYTES, "characters", self.name)
            if size > max(limits.FREE_EXPANSION, limits.MOST_EXPANSION * self._size):
                raise InputError(
                    f"{self.name} expands more than {limits.MOST_EXPANSION} times, which is the limit: "
                    "if it is an edge list, decompress it first"
                )
        return bad_line, has_accents


class _BorrowingWrapper(io.TextIOWrapper):
    def close(self) -> None:
        """The bytes stay open for the next pass."""


@contextmanager
def open_text(path: str | os.PathLike[str], encoding: str | None) -> Iterator[Text]:
    name = "standard input" if path == "-" else os.fspath(path)
    try:
        with ExitStack() as stack:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if path == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                while chunk := pipe.read(1 << 20):
                    limits.check(file.tell() + len(chunk), limits.MOST_BYTES, "bytes", name)
                    file.write(chunk)
            yield Text(name, file, encoding)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}): fetch or compress it again") from None
    except UnicodeError as error:
        raise InputError(
            f"{name} cannot be decoded ({error}): save it again, or {_NAME_THE_ENCODING}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
