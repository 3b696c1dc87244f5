"""What a row of nodes takes on one device, worked out from shapes alone.

`forward` and `backward` write the nodes out as the steps that MXNet would run, `costs` says what each takes beside its
outputs, and `allocation` adds up what is alive at each step.
"""

from ..kernels.backend import Backend
from .footprints import Footprint, footprint, saved_by_maker, saved_bytes, wrong_in_place

__all__ = ["Backend", "Footprint", "footprint", "saved_by_maker", "saved_bytes", "wrong_in_place"]
