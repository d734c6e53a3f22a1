"""Writes the codebooks of the IQ2 and IQ3 formats, as gguf-py has them. Needs gguf and numpy.

Each file is its entries in order, and each entry the magnitudes of 8 (IQ2) or 4 (IQ3) weights, a byte each.
"""

from pathlib import Path

import numpy as np
from gguf import quants

for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
    kind = getattr(quants, name)
    kind.init_grid()
    Path(__file__).with_name(f"{name.lower()}.bin").write_bytes(kind.grid.astype(np.uint8).tobytes())
