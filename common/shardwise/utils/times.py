"""Times as users write and read them."""

import numpy as np
import pandas as pd

from shardwise.errors import ShardwiseError


def parse_time(text: str, option: str) -> np.datetime64:
    """Parse an ISO 8601 date or time, in UTC unless it names an offset."""
    time = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(time):
        raise ShardwiseError(f"{option} must be a date or time such as 2020-01-31 or 2020-01-31T06:00, not {text!r}.")
    return np.datetime64(time.tz_localize(None), "s")


def format_time(time: np.datetime64) -> str:
    """Format a time in ISO 8601, to the minute."""
    return str(np.datetime_as_string(time, unit="m"))
