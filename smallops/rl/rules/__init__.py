"""The rules that plan `smallops.rl`'s routines natively, and their samples.

Each rule follows the definition of the same name, and declines whatever that would refuse.
"""
