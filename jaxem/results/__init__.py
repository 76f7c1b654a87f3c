"""The result of a fit, its formatting, and the container in which results are stored."""
