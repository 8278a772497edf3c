"""Settings that must precede the import of torch."""

import atexit
import gc

_paused = False


def before_heavy_imports() -> None:
    """A quarter of their time would go to searching for garbage among objects that all stay."""
    global _paused
    _paused = gc.isenabled()
    gc.disable()


def after_heavy_imports() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings report all that was frozen as leaked
        gc.enable()
