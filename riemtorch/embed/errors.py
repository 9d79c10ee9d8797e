"""The error for input that the user can mend."""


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
