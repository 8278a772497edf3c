"""Readers, downloads and generators of the recipes' data sets. Nothing here depends on a backend or a run."""
