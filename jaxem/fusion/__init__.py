"""Compiling a model's own function of rows into one Pallas Mosaic GPU kernel."""
