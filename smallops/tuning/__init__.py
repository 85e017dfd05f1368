"""Measurement, shared by the command line and the asv suite."""
