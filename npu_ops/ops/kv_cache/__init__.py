"""Finding, encoding and writing the rows of a paged cache."""
