"""What a Preprocessor is, and how one is applied to rows."""
