"""Files, the cache, seeds, timers and formatting, for every other package."""
