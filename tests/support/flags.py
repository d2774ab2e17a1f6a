"""Command lines."""


def changed(flags, *pairs):
    """The flags with other values, or more flags, since a flag that is given twice is refused."""
    flags = list(flags)
    for flag, value in zip(pairs[::2], pairs[1::2], strict=True):
        if flag in flags:
            flags[flags.index(flag) + 1] = value
        else:
            flags += [flag, value]
    return flags
