"""Short training scripts, written for stock Accelerate. docs/idioms.md gives the outcome of each on each backend.

An idiom is a function of the Accelerator class, and returns the numbers to compare. It runs in a process of its own,
in an empty folder that its ranks share.
"""

from importlib import import_module

GROUPS = ("loops", "loaders", "losses", "metrics", "optimizers", "models", "weights", "saving", "settings")
IDIOMS = {}


def idiom(function=None, *, tolerance=1e-4, reference="stock"):
    """Add a function to the table. One that draws random numbers has our own one process as its reference."""

    def add(function):
        assert function.__name__ not in IDIOMS
        function.tolerance, function.reference = tolerance, reference
        IDIOMS[function.__name__] = function
        return function

    return add(function) if function else add


def load():
    for group in GROUPS:
        import_module(f"idioms.{group}")
    return IDIOMS
