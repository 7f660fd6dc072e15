"""What the extension modules were built with. CMake writes it beside them."""

VERSION: str
TORCH: str
MPI: str  # the standard's version, or empty
CUDA: str  # the toolkit's version, or empty
