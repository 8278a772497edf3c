"""For the processes that tests start. Most of a launch is imports, and a quarter of that is garbage collection."""

import gc

gc.set_threshold(300_000)
