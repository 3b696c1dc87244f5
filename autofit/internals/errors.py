"""Recognising a lack of memory in MXNet's errors, which have no type or code for it: only their text."""

from __future__ import annotations

import re

_NO_MEMORY = re.compile(
    "|".join(
        [
            # The host: arrays, mshadow's buffers, the engine's object pool, shared memory, and C++ itself.
            r"Failed to allocate CPU Memory|AlignedMallocPitch failed|: Allocation failed",
            r"failed with error Cannot allocate memory|std::bad_alloc",
            # CUDA's own words, after any of MXNet's prefixes. One operator's help, quoted in errors, has them too.
            r"(?<!if you face )out of memory",
            r"_STATUS_ALLOC(ATION)?_FAILED|NVRTC_ERROR_OUT_OF_MEMORY",
            # Some checks print only the status's number.
            r"(cudaSuccess|CUFFT_SUCCESS) \(2 vs\. 0\)|CU(BLAS_STATUS_SUCCESS \(3|RAND_STATUS_SUCCESS \(102) vs\. 0\)",
            r"CU(SOLVER|DNN)_STATUS_SUCCESS \(2 vs\. 0\)",
            # Autotuning tries the algorithms in the free memory. Without it ("Failed to get"), memory plays no part.
            r"Failed to find any [\w-]+ (de)?convolution algorithm",
            # MKLDNN does not say why. Unlike a descriptor or an attribute, these fail for want of memory alone.
            r"could not (create|execute) a (primitive|memory)(?! descriptor)|can't alloc",
        ]
    )
)
_NOT_THE_POOLS_RETRY = "cudaMalloc failed: "  # the pools retry when memory is short, and say this of all else


def reports_no_memory(text: str) -> bool:
    return bool(_NO_MEMORY.search(text)) and _NOT_THE_POOLS_RETRY not in text


def lacks_an_algorithm(text: str) -> bool:
    """Whether cuDNN has none for a convolution within its workspace limit."""
    return bool(re.search(r"Failed to (find|get) any [\w-]+ (de)?convolution algorithm", text))
