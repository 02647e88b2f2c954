"""Parsing the stats that a program prints.

parser (bytes to lines worth reading) → streams (one per prefix) → structs and blocks → records
"""
