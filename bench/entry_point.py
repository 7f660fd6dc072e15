#!/usr/bin/env python3
"""A wheel's brigade-bench command. The program itself lies in the package, beside its libraries."""

import os
import signal
import sys
from importlib import metadata


def main() -> None:
    # Importing brigade would load torch.
    program = str(metadata.distribution("brigade-ddp").locate_file("brigade/brigade-bench"))
    if not os.path.exists(program):
        print(
            "brigade-bench: brigade was built without MPI. Install MPI's development package "
            "(libopenmpi-dev), and then brigade again with pip's --no-cache-dir --force-reinstall "
            "--no-deps.",
            file=sys.stderr,
        )
        sys.exit(2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would too
    os.execv(program, ["brigade-bench", *sys.argv[1:]])


if __name__ == "__main__":
    main()
