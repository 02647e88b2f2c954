"""History in, findings out. Each rule is a file with one pure function, `find`."""
