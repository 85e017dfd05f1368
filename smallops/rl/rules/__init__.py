"""The rules that plan `smallops.rl`'s routines natively, and their samples.

Each follows the torch version of its name. Whatever that would refuse, a rule declines.
"""
