"""What an error from the GPU says about a kernel, and about the process."""

import re

import torch

# The allocator has a type for it. The driver, cuBLAS and cuDNN have only these words.
_OUT_OF_MEMORY = re.compile(r"out.of.memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    """After a trap cuBLAS too says that it could not allocate, which does not count."""
    return _speaks_of_memory(error) and not is_context_lost()


def in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def wait_for(device: torch.device) -> None:
    """Waits for the current stream. After a kernel has trapped or faulted, it always raises."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def is_context_lost() -> bool:
    """On this thread's current GPU."""
    try:
        wait_for(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
    except RuntimeError as error:
        return not _speaks_of_memory(error)  # on a full GPU, no context can be made
    return False


def _speaks_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
