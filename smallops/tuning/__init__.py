"""Timing and the measurement of thresholds, shared by the command line and the asv suite."""
