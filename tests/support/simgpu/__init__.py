"""Sets up the simulated card inside the virtual environment: MXNet's GPU wheel, and the libraries built for it."""

import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

WHEEL = "mxnet-cu112==1.9.1"
HOME = Path(sys.prefix, "simgpu")
SITE = HOME / "site"  # apart from site-packages, where it would overwrite the CPU wheel
SOURCES = Path(__file__).parent


def _make_once(folder, command):
    """Runs `command` with a draft folder as its last argument, so that an interrupted run leaves nothing half made."""
    HOME.mkdir(exist_ok=True)
    with FileLock(HOME / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=HOME) as parent:
                draft = Path(parent, "draft")
                subprocess.run([*command, draft], check=True)
                draft.rename(folder)


@functools.lru_cache(maxsize=None)
def libraries():
    """The folder that stands in for CUDA, cuDNN and NVML."""
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".c", ".cc", ".h", ".sh"))
    built = HOME / f"build-{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}"
    _make_once(SITE, [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", WHEEL, "--target"])
    _make_once(built, ["bash", SOURCES / "build.sh", SITE / "mxnet"])
    return built


def environment():
    """The variables that put a new process on the simulated card."""
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(libraries()), os.environ.get("LD_LIBRARY_PATH")])),
        "LD_PRELOAD": str(libraries() / "libsimgpu.so"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "MXNET_USE_FUSION": "0",
        "MXNET_CUDNN_LIB_CHECKING": "0",
    }
