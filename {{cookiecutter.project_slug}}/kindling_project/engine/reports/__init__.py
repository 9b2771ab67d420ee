"""What people read: self-contained pages, and tables of runs and disputed labels."""
