"""Running a file of rows: in order, and resumable."""
