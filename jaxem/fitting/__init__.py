"""From a batch to its fits: starts, precision stages, restarts and data sources."""
