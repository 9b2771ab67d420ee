"""Writes the reports: self-contained HTML pages, and tables of runs and of disputed labels."""
