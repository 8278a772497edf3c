"""ERA5's variables: ECMWF's short names, WeatherBench2's long names, and their usual units."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwise.data.era5.units import UNKNOWN


class Era5Variable(NamedTuple):
    """An ERA5 variable's short names (separated by spaces), units and CF standard name."""

    short_names: str
    units: str
    standard_name: str = ""


ATMOSPHERIC = {
    "geopotential": Era5Variable("z", "m2 s-2", "geopotential"),
    "temperature": Era5Variable("t", "K", "air_temperature"),
    "u_component_of_wind": Era5Variable("u", "m s-1", "eastward_wind"),
    "v_component_of_wind": Era5Variable("v", "m s-1", "northward_wind"),
    "vertical_velocity": Era5Variable("w", "Pa s-1", "lagrangian_tendency_of_air_pressure"),
    "specific_humidity": Era5Variable("q", "kg kg-1", "specific_humidity"),
    "relative_humidity": Era5Variable("r", "%", "relative_humidity"),
    "vorticity": Era5Variable("vo", "s-1", "atmosphere_relative_vorticity"),
    "divergence": Era5Variable("d", "s-1", "divergence_of_wind"),
    "potential_vorticity": Era5Variable("pv", "K m2 kg-1 s-1"),
    "ozone_mass_mixing_ratio": Era5Variable("o3", "kg kg-1", "mass_fraction_of_ozone_in_air"),
    "fraction_of_cloud_cover": Era5Variable("cc", "1"),
    "specific_cloud_ice_water_content": Era5Variable("ciwc", "kg kg-1"),
    "specific_cloud_liquid_water_content": Era5Variable("clwc", "kg kg-1"),
    "specific_rain_water_content": Era5Variable("crwc", "kg kg-1"),
    "specific_snow_water_content": Era5Variable("cswc", "kg kg-1"),
}
SURFACE = {
    "2m_temperature": Era5Variable("t2m 2t", "K", "air_temperature"),
    "2m_dewpoint_temperature": Era5Variable("d2m 2d", "K", "dew_point_temperature"),
    "10m_u_component_of_wind": Era5Variable("u10 10u", "m s-1", "eastward_wind"),
    "10m_v_component_of_wind": Era5Variable("v10 10v", "m s-1", "northward_wind"),
    "100m_u_component_of_wind": Era5Variable("u100 100u", "m s-1", "eastward_wind"),
    "100m_v_component_of_wind": Era5Variable("v100 100v", "m s-1", "northward_wind"),
    "10m_wind_speed": Era5Variable("si10 10si", "m s-1", "wind_speed"),
    "mean_sea_level_pressure": Era5Variable("msl", "Pa", "air_pressure_at_mean_sea_level"),
    "surface_pressure": Era5Variable("sp", "Pa", "surface_air_pressure"),
    "sea_surface_temperature": Era5Variable("sst", "K", "sea_surface_temperature"),
    "skin_temperature": Era5Variable("skt", "K", "surface_temperature"),
    "sea_ice_cover": Era5Variable("siconc ci", "1", "sea_ice_area_fraction"),
    "snow_depth": Era5Variable("sd", "m"),
    "boundary_layer_height": Era5Variable("blh", "m", "atmosphere_boundary_layer_thickness"),
    "total_cloud_cover": Era5Variable("tcc", "1", "cloud_area_fraction"),
    "total_column_water": Era5Variable("tcw", "kg m-2"),
    "total_column_water_vapour": Era5Variable("tcwv", "kg m-2", "atmosphere_mass_content_of_water_vapor"),
    "total_precipitation": Era5Variable("tp", "m", "lwe_thickness_of_precipitation_amount"),
    "toa_incident_solar_radiation": Era5Variable("tisr", "J m-2"),
}
STATIC = {
    "geopotential_at_surface": Era5Variable("", "m2 s-2", "surface_geopotential"),
    "land_sea_mask": Era5Variable("lsm", "1", "land_area_fraction"),
    "lake_cover": Era5Variable("cl", "1"),
    "soil_type": Era5Variable("slt", "1"),
    "high_vegetation_cover": Era5Variable("cvh", "1"),
    "low_vegetation_cover": Era5Variable("cvl", "1"),
    "type_of_high_vegetation": Era5Variable("tvh", "1"),
    "type_of_low_vegetation": Era5Variable("tvl", "1"),
    "standard_deviation_of_orography": Era5Variable("sdor", "m"),
    "standard_deviation_of_filtered_subgrid_orography": Era5Variable("sdfor", "m"),
    "angle_of_sub_gridscale_orography": Era5Variable("anor", "radians"),
    "anisotropy_of_sub_gridscale_orography": Era5Variable("isor", "1"),
    "slope_of_sub_gridscale_orography": Era5Variable("slor", "1"),
}
KNOWN = ATMOSPHERIC | SURFACE | STATIC
HOURLY_PRECIPITATION = "total_precipitation"
RADIATION = "toa_incident_solar_radiation"
CLOCK_PREFIXES = ("year_progress", "day_progress")  # computed from the time, never read

_LONG_NAMES = {short: name for name, known in KNOWN.items() for short in known.short_names.split()}


def long_name(name: str) -> str:
    """Return WeatherBench2's name for a variable. An unknown one keeps its own."""
    return _LONG_NAMES.get(name, name)


def stated_units(stored: Mapping[Any, Any]) -> str:
    """Return the units that a variable's attributes state, or an empty string."""
    units = next((str(stored[key]).strip() for key in ("units", "Units", "unit") if key in stored), "")
    return "" if units == UNKNOWN else units


def describe(name: str, stored: Mapping[Any, Any]) -> dict[str, str]:
    """Return a variable's CF attributes: those that its file stores, completed with ERA5's."""
    known = KNOWN.get(
        HOURLY_PRECIPITATION if name.startswith(HOURLY_PRECIPITATION) else name, Era5Variable("", UNKNOWN)
    )
    attributes = {
        "long_name": str(stored.get("long_name") or name.replace("_", " ")),
        "units": stated_units(stored) or known.units,
    }
    standard_name = known.standard_name or str(stored.get("standard_name", "unknown"))
    return attributes if standard_name == "unknown" else attributes | {"standard_name": standard_name}
