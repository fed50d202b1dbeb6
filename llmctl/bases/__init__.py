"""Finding, fetching and reading base models."""
