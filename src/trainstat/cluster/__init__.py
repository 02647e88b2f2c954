"""One job on many machines: asking its sources, and judging their answers together."""
