"""Write a file whole, or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias
from uuid import uuid4

from riemtorch.embed.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    target = Path(path).resolve()
    draft = _draft_of(target)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_output(path: PathLike, flag: str = "--out", inputs: Iterable[PathLike] = ()) -> None:
    """Fail before the work, not after it, if `replacing` could not write here or would destroy an input."""
    target = Path(path)
    if os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"{flag} {path} names a folder: name a file in it")
    try:
        if target.exists():
            if not target.is_file():
                raise InputError(f"{flag} {path} is not a regular file: name one")
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise InputError(f"{flag} {path} would overwrite the input: choose another name")
            if not os.access(target, os.W_OK):
                raise InputError(f"{flag} {path} is read-only: choose another name")
        draft = _draft_of(target.resolve())
        draft.touch()
        draft.unlink()
    except OSError as error:
        raise InputError(
            f"{flag} {path} cannot be written in the folder {target.absolute().parent} "
            f"({error.strerror}): choose another"
        ) from None


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{uuid4().hex}.partial")
