"""Where recorded items become totals, and the threads that serve them."""
