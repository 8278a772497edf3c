"""Files, the cache, seeds and timers, for every other package."""
