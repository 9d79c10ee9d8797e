"""Hand a file to another library's parser safely."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any
from xml.parsers import expat

from riemtorch.embed.errors import InputError


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"reading {name} needs {module} ({error}): pip install 'riemtorch[formats]'"
        ) from None


@contextmanager
def parsing(name: str, kind: str) -> Iterator[None]:
    """Turn a parser's error, which for a damaged file may be of any class, into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError, UnicodeError):
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot be read as {kind} ({error!s:.200}): mend it, or pass --input-format table if it is one"
        ) from None


def refuse_entities(file: IO[bytes], name: str) -> None:
    """Refuse XML that declares entities. They come before the first element, so only that much is parsed."""

    def declared(entity: str, *_: Any) -> None:
        raise InputError(
            f"{name} declares the XML entity {entity!r:.40}, and none is expanded: save it without"
        )

    def started(*_: Any) -> None:
        raise StopIteration

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = declared, started
    with suppress(StopIteration, expat.ExpatError):  # the real parser reports what is no XML
        parser.ParseFile(file)
