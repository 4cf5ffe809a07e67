"""Import a subcommand's modules without the garbage collector's cost."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected_imports() -> Iterator[None]:
    """Keep the garbage collector away from the modules that the block imports, then and until the process ends.

    They live as long as the process. Scanning PyTorch's again and again would take a third of the start-up.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
