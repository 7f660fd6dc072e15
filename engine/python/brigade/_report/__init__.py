"""`brigade report`: reads a monitor's files, and draws them on one page."""
