"""Runs PTX on the CPU and checks it for races, deadlocks and breaches of the ISA.

README.md, beside this file, describes the model and lists the rules.
"""

from .counts import Counts
from .driver import CONTRACTS, SCHEDULES, Finding, Kernel, Memory, encode_tensor_map

__all__ = ["CONTRACTS", "SCHEDULES", "Counts", "Finding", "Kernel", "Memory", "encode_tensor_map"]
