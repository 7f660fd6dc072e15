"""What `brigade run` does to a script, from its start to its end."""
