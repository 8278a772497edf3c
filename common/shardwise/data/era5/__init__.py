"""Read ERA5 from NetCDF, GRIB or Zarr, or generate a small simulated atmosphere."""

from shardwise.data.era5.load import open_record
from shardwise.data.era5.record import Record
from shardwise.data.era5.simulate import simulate_atmosphere

__all__ = ["Record", "open_record", "simulate_atmosphere"]
