"""ECMWF's short names, WeatherBench2's long ones, and what to say of a variable when its file does not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwise.data.era5.units import UNKNOWN


class Known(NamedTuple):
    short_names: str
    units: str
    standard_name: str = ""


ATMOSPHERIC = {
    "geopotential": Known("z", "m2 s-2", "geopotential"),
    "temperature": Known("t", "K", "air_temperature"),
    "u_component_of_wind": Known("u", "m s-1", "eastward_wind"),
    "v_component_of_wind": Known("v", "m s-1", "northward_wind"),
    "vertical_velocity": Known("w", "Pa s-1", "lagrangian_tendency_of_air_pressure"),
    "specific_humidity": Known("q", "kg kg-1", "specific_humidity"),
    "relative_humidity": Known("r", "%", "relative_humidity"),
    "vorticity": Known("vo", "s-1", "atmosphere_relative_vorticity"),
    "divergence": Known("d", "s-1", "divergence_of_wind"),
    "potential_vorticity": Known("pv", "K m2 kg-1 s-1"),
    "ozone_mass_mixing_ratio": Known("o3", "kg kg-1", "mass_fraction_of_ozone_in_air"),
    "fraction_of_cloud_cover": Known("cc", "1"),
    "specific_cloud_ice_water_content": Known("ciwc", "kg kg-1"),
    "specific_cloud_liquid_water_content": Known("clwc", "kg kg-1"),
    "specific_rain_water_content": Known("crwc", "kg kg-1"),
    "specific_snow_water_content": Known("cswc", "kg kg-1"),
}
SURFACE = {
    "2m_temperature": Known("t2m 2t", "K", "air_temperature"),
    "2m_dewpoint_temperature": Known("d2m 2d", "K", "dew_point_temperature"),
    "10m_u_component_of_wind": Known("u10 10u", "m s-1", "eastward_wind"),
    "10m_v_component_of_wind": Known("v10 10v", "m s-1", "northward_wind"),
    "100m_u_component_of_wind": Known("u100 100u", "m s-1", "eastward_wind"),
    "100m_v_component_of_wind": Known("v100 100v", "m s-1", "northward_wind"),
    "10m_wind_speed": Known("si10 10si", "m s-1", "wind_speed"),
    "mean_sea_level_pressure": Known("msl", "Pa", "air_pressure_at_mean_sea_level"),
    "surface_pressure": Known("sp", "Pa", "surface_air_pressure"),
    "sea_surface_temperature": Known("sst", "K", "sea_surface_temperature"),
    "skin_temperature": Known("skt", "K", "surface_temperature"),
    "sea_ice_cover": Known("siconc ci", "1", "sea_ice_area_fraction"),
    "snow_depth": Known("sd", "m"),
    "boundary_layer_height": Known("blh", "m", "atmosphere_boundary_layer_thickness"),
    "total_cloud_cover": Known("tcc", "1", "cloud_area_fraction"),
    "total_column_water": Known("tcw", "kg m-2"),
    "total_column_water_vapour": Known("tcwv", "kg m-2", "atmosphere_mass_content_of_water_vapor"),
    "total_precipitation": Known("tp", "m", "lwe_thickness_of_precipitation_amount"),
    "toa_incident_solar_radiation": Known("tisr", "J m-2"),
}
STATIC = {
    "geopotential_at_surface": Known("", "m2 s-2", "surface_geopotential"),
    "land_sea_mask": Known("lsm", "1", "land_area_fraction"),
    "lake_cover": Known("cl", "1"),
    "soil_type": Known("slt", "1"),
    "high_vegetation_cover": Known("cvh", "1"),
    "low_vegetation_cover": Known("cvl", "1"),
    "type_of_high_vegetation": Known("tvh", "1"),
    "type_of_low_vegetation": Known("tvl", "1"),
    "standard_deviation_of_orography": Known("sdor", "m"),
    "standard_deviation_of_filtered_subgrid_orography": Known("sdfor", "m"),
    "angle_of_sub_gridscale_orography": Known("anor", "radians"),
    "anisotropy_of_sub_gridscale_orography": Known("isor", "1"),
    "slope_of_sub_gridscale_orography": Known("slor", "1"),
}
KNOWN = ATMOSPHERIC | SURFACE | STATIC
HOURLY_PRECIPITATION = "total_precipitation"
RADIATION = "toa_incident_solar_radiation"
CLOCK_PREFIXES = ("year_progress", "day_progress")  # computed from the time, never read

_LONG_NAMES = {short: name for name, known in KNOWN.items() for short in known.short_names.split()}


def long_name(name: str) -> str:
    """WeatherBench2's name for a variable; one that is not known keeps its own."""
    return _LONG_NAMES.get(name, name)


def stated_units(stored: Mapping[Any, Any]) -> str:
    """The units among a variable's attributes, or nothing."""
    units = next((str(stored[key]).strip() for key in ("units", "Units", "unit") if key in stored), "")
    return "" if units == UNKNOWN else units


def describe(name: str, stored: Mapping[Any, Any]) -> dict[str, str]:
    """CF attributes from those that a file stores, completed from the tables."""
    known = KNOWN.get(HOURLY_PRECIPITATION if name.startswith(HOURLY_PRECIPITATION) else name, Known("", UNKNOWN))
    attributes = {
        "long_name": str(stored.get("long_name") or name.replace("_", " ")),
        "units": stated_units(stored) or known.units,
    }
    standard_name = known.standard_name or str(stored.get("standard_name", "unknown"))
    return attributes if standard_name == "unknown" else attributes | {"standard_name": standard_name}
