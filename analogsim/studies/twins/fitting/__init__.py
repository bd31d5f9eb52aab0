"""Choose and fit a profile's models of cells."""
