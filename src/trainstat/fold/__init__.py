"""Turns recorded events into phases, loops, steps and samples. It knows no framework."""
