"""Reading the ranks' dumps: what `brigade trace` does."""
