"""A small training runtime in NumPy, and an example of what a framework gives trainstat.

`memory` and `graph` only build the stats types; `train` is the one file that exports them.
`group` joins the ranks, and `faults` breaks one of them on request.
"""
