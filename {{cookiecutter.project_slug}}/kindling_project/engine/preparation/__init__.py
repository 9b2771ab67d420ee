"""Reads, encodes, splits and checks the data before training. Start at prepare.py."""
