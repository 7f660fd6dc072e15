"""The optimizers of brigade.optim."""
