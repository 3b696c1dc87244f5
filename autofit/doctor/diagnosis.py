"""From facts to problems and their cures. Nothing here touches the machine."""

from __future__ import annotations

import itertools
import re
from typing import Iterator, NamedTuple

from ..installation import CYTHON, INSTALL, WITHOUT_CYTHON, numpy_is_too_new
from .facts import Facts

# Major compute capabilities, by a pattern for the wheel. mxnet-cu112 has machine code for sm_50 to sm_86, which also
# runs on later minor versions, and no PTX. For the others, this is all that their CUDA can compile for.
_MAJORS = {"mxnet-cu112": range(5, 9), "mxnet-cu11[0-7]": range(3, 9), r"mxnet-cu(9|10)\d(mkl)?": range(3, 8)}
_CUDA_WHEELS = {
    "libcudart": "nvidia-cuda-runtime-cu11",
    "libcublas": "nvidia-cublas-cu11",
    "libcudnn": '"nvidia-cudnn-cu11<9"',
    "libcufft": "nvidia-cufft-cu11",
    "libcurand": "nvidia-curand-cu11",
    "libcusolver": "nvidia-cusolver-cu11",
    "libcusparse": "nvidia-cusparse-cu11",
    "libnccl": "nvidia-nccl-cu11",
    "libnvrtc": "nvidia-cuda-nvrtc-cu11",
    "libnvToolsExt": "nvidia-nvtx-cu11",
}


class Problem(NamedTuple):
    cause: str
    cure: str


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def _libraries(missing: tuple[str, ...]) -> Iterator[Problem]:
    wheels = {name: wheel for name in missing for stem, wheel in _CUDA_WHEELS.items() if name.startswith(stem)}
    if wheels:
        yield Problem(
            f"MXNet needs CUDA libraries that are not found: {', '.join(wheels)}.",
            f"For mxnet-cu112 run `pip install {' '.join(dict.fromkeys(wheels.values()))}`, and add their folders, "
            "site-packages/nvidia/*/lib, to LD_LIBRARY_PATH.",
        )
    for name in missing:
        if name.startswith(("libcuda.so", "libnvidia-ml")):
            yield Problem(
                f"NVIDIA's driver is not found ({name}).",
                "Install the driver, or start the container with `--gpus all`. Without a GPU, use the wheel `mxnet`.",
            )
        elif name not in wheels:
            yield Problem(f"MXNet needs {name}, which is not found.", "Install the system package that holds it.")


def _import(facts: Facts) -> Iterator[Problem]:
    failure = facts.mxnet.failure
    if failure is None:
        return
    if failure.endswith("No module named 'mxnet'"):
        yield Problem("MXNet is not installed.", f"To install it, {INSTALL}.")
        return
    known = list(_libraries(facts.missing_libraries))
    if facts.numpy and numpy_is_too_new(facts.numpy):
        known.append(Problem(f"numpy {facts.numpy} is too new for MXNet.", 'Run `pip install "numpy<1.24"`.'))
    if "SIGILL" in failure:
        known.append(
            Problem("MXNet uses instructions that this CPU lacks.", "Build MXNet from source on this machine.")
        )
    yield from known or [Problem(f"MXNet does not start: {failure}", f"Uninstall MXNet; then, {INSTALL}.")]


def _versions(facts: Facts) -> Iterator[Problem]:
    if len(facts.wheels) > 1:
        yield Problem(
            f"{' and '.join(facts.wheels)} are installed over each other, and share their files.",
            f"Run `pip uninstall {' '.join(facts.wheels)}`, then install one of them.",
        )
    version = facts.mxnet.version or next(iter(facts.wheels.values()), None)
    if version and _release(version) < (1, 8):
        faults = (
            ': with grad_req="add" it gives wrong gradients for BatchNorm and for a weight used several times '
            "(apache/mxnet 16708, 18499)"
        )
        cause = f"MXNet {version} is too old{faults if _release(version) == (1, 6) else ' for autofit'}."
        yield Problem(cause, "Upgrade to MXNet 1.9.1.")
    elif version and _release(version) >= (2, 0):
        yield Problem(f"MXNet {version} has another Gluon, which autofit does not support.", "Install MXNet 1.9.1.")


def _build(facts: Facts) -> Iterator[Problem]:
    if facts.mxnet.uses_cython:
        yield Problem(CYTHON, WITHOUT_CYTHON)
    if facts.mxnet.missing:
        yield Problem(
            f"autofit does not know the inside of this build, and goes without: {'; '.join(facts.mxnet.missing)}.",
            "Training still fits, but set a memory_limit with room to spare, since a failed allocation may end the "
            "process. The x86-64 wheels of MXNet 1.9.1 lack nothing.",
        )


def _gpus(facts: Facts) -> Iterator[Problem]:
    for wheel, card in itertools.product(facts.wheels, facts.cards):
        majors = next((majors for pattern, majors in _MAJORS.items() if re.fullmatch(pattern, wheel)), None)
        if majors and card.capability and card.capability[0] not in majors:
            architecture = "{}.{}".format(*card.capability)
            yield Problem(
                f"{wheel} has no code for GPU {card.index}, {card.name} (compute capability {architecture}).",
                "Install mxnet-cu112 in its place."
                if card.capability[0] in _MAJORS["mxnet-cu112"]
                else f"Use a card of capability 5.0 to 8.9, or build MXNet with MXNET_CUDA_ARCH={architecture}.",
            )
    if "CUDA" in facts.mxnet.features and not facts.mxnet.gpus:
        yield Problem(
            "MXNet is built for CUDA, but sees no GPU.",
            "Check that `nvidia-smi` works, and that the driver supports the wheel's CUDA version."
            if facts.visible_devices is None
            else f"Check CUDA_VISIBLE_DEVICES, which is {facts.visible_devices!r}.",
        )


def diagnose(facts: Facts) -> list[Problem]:
    return [*_import(facts), *_versions(facts), *_build(facts), *_gpus(facts)]
