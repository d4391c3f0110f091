"""`watch` as a callback of a training library. Each module imports its own library."""
