"""How a pointer's bits say which array or variable it points into, and in which state space.

Each array and each variable is a *region* of its own, far from the next, so that running off its end is an error and
never reaches a neighbour. An address is the region's number in the high bits, plus an offset. Shared, constant and
local addresses fit 32 bits, and become generic by adding their state space's *window*. A global one is generic.
"""

from __future__ import annotations

GLOBAL_SHIFT = 40
# No shared or constant variable comes near 2**19 bytes, and a thread's stack is limited to that.
SHORT_SHIFT = 20
SHORT_REGIONS = 2 ** (32 - SHORT_SHIFT) - 1

WINDOWS = {"shared": 1 << GLOBAL_SHIFT, "const": 2 << GLOBAL_SHIFT, "local": 3 << GLOBAL_SHIFT}
_FIRST_GLOBAL = len(WINDOWS) + 1
_STATE_SPACES = {window >> GLOBAL_SHIFT: space for space, window in WINDOWS.items()}


def region_address(space: str, index: int) -> int:
    """Where the region with this index starts, within its state space. None starts at the null pointer."""
    return (_FIRST_GLOBAL + index) << GLOBAL_SHIFT if space == "global" else (1 + index) << SHORT_SHIFT


def generic(space: str, address: int) -> int:
    return WINDOWS.get(space, 0) + address


def state_space_of(address: int) -> str:
    """The state space that a generic address is in."""
    return _STATE_SPACES.get(_nearest(address, GLOBAL_SHIFT) >> GLOBAL_SHIFT, "global")


def nearest_region(address: int) -> tuple[int, int]:
    """The generic address of the region that an address is meant for, and how far its addresses reach either way."""
    shift = GLOBAL_SHIFT if state_space_of(address) == "global" else SHORT_SHIFT
    return _nearest(address, shift), 1 << (shift - 1)


def _nearest(address: int, shift: int) -> int:
    return ((address + (1 << (shift - 1))) >> shift << shift) % 2**64


# Regions that every kernel has. The rest follow these.
STACK = region_address("local", 0)
PARAMETERS = region_address("const", 0)
DYNAMIC_SHARED = region_address("shared", 0)
RESERVED_SHARED = region_address("shared", 1)
