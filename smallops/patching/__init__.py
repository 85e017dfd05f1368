"""`accelerate` and the patches that it makes to torch. Start at `switch.py`, whose `Switch` owns all the state."""
