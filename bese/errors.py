"""What the project raises and warns with."""


class InputError(ValueError):
    """Bad input or usage. The message names the place, the cause and the remedy; commands exit with 2."""


class BeseWarning(UserWarning):
    """The work was done, but not quite as the caller may expect."""
