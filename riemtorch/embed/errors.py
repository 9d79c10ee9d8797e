"""The error for input that the user can mend."""

from typing import Any

from riemtorch.manifolds.internals.arguments import is_whole_number


class InputError(ValueError):
    """Input that cannot be embedded. The message names the cause and the remedy.

    Examples:
        >>> from riemtorch import embed
        >>> try:
        ...     embed.Hierarchy([("hen", "egg"), ("egg", "hen")])
        ... except embed.InputError as error:
        ...     print(str(error).partition(":")[0])
        the edges form a cycle, 'egg' -> 'hen' -> 'egg'
    """


def require_whole(name: str, value: Any, least: int) -> int:
    """Return the option as an int, or raise."""
    if not is_whole_number(value) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)
