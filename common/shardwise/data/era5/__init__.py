"""Weather data: ERA5 as users bring it, or a simulated atmosphere."""

from shardwise.data.era5.load import open_record
from shardwise.data.era5.record import Record
from shardwise.data.era5.simulate import simulate_atmosphere

__all__ = ["Record", "open_record", "simulate_atmosphere"]
