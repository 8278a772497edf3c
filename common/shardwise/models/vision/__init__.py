"""Layers that the image models share."""
