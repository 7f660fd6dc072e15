"""The DistributedDataParallel wrapper."""
