"""The error that a user can act on."""


class ShardwiseError(Exception):
    """An error shown as its message alone, with no traceback. It must name the cause and, if there is one, the fix."""
