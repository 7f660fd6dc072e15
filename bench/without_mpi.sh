#!/usr/bin/env bash
# Installed as brigade-bench by a wheel that was built without MPI.
echo "brigade-bench: brigade was built without MPI. Install MPI's development package" \
  "(libopenmpi-dev), and then brigade again with pip's --no-cache-dir --force-reinstall --no-deps." >&2
exit 2
