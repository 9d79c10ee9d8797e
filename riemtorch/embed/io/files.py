"""Write a file whole, or not at all."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias
from uuid import uuid4

from riemtorch.embed.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has ended without an error."""
    target = Path(path).resolve()
    try:
        with _draft_beside(target) as draft:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    except OSError as error:  # a failed write, as on a full disk, names no file
        if error.errno and (error.filename is None or str(error.filename).endswith(".partial")):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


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
        with _draft_beside(target.resolve()):
            pass
    except OSError as error:
        raise InputError(
            f"{flag} {path} cannot be written in the folder {target.absolute().parent} "
            f"({error.strerror}): choose another"
        ) from None


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """Yield an empty temporary file, locked while in use. Unlocked ones, left by killed runs, are removed first."""
    for left in target.parent.glob(f".{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError), ExitStack() as stack:
            _lock(left, stack, wait=False)
            left.unlink()
    with ExitStack() as stack:
        while True:  # another run may remove it in the moment before it is locked
            draft = target.with_name(f".{uuid4().hex}.partial")
            draft.touch()
            stack.callback(draft.unlink, missing_ok=True)
            with suppress(OSError):  # a file system without locks keeps what killed runs leave
                _lock(draft, stack, wait=True)
            if draft.exists():
                break
        yield draft


def _lock(path: Path, stack: ExitStack, wait: bool) -> None:
    if sys.platform != "win32":  # which refuses to remove an open file anyway
        import fcntl

        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
