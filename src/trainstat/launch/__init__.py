"""Running a program or following a log, and exporting the ranks found in its text."""
