"""The errors that Strew raises. Each is also the built-in error that a caller would expect."""


class StrewError(Exception):
    """The base of every error that Strew raises on purpose."""


class ModelError(StrewError, ValueError):
    """A model cannot be read, or breaks the rules of its format."""


class InputError(StrewError, ValueError):
    """An input is missing, or shapes do not fit together."""


class DTypeError(StrewError, TypeError):
    """A tensor has an element type that its place does not allow."""


class BadIndexError(StrewError, IndexError):
    """An index is out of range."""


class TooLargeError(StrewError, MemoryError):
    """A tensor does not fit in memory."""


class MismatchError(StrewError):
    """Two models that should compute the same do not."""


def at_node(error: StrewError, label: str) -> StrewError:
    """The same kind of error, saying which node it comes from."""
    return type(error)(f"{label}: {error}")


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)
