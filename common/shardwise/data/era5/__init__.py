"""Read ERA5 from NetCDF, GRIB or Zarr, or generate a small simulated atmosphere."""
