"""Converting and validating the data and parameters that users pass."""
