"""Models of one row, which fit alone or as the components of a larger model."""
