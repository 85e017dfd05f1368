"""What runs a call: the entry, its guards and the result pool. Every function here is compiled."""
