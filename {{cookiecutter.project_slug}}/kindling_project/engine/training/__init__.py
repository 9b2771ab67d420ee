"""Lightning's Trainer, with the callbacks that make a run exact and resumable."""
