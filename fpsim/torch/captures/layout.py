"""The bytes of a capture. All numbers are little-endian, and there is no pickle.

It starts with a preamble and its CRC-32. Then come frames: a kind, a length, the contents, and a CRC-32 that also
covers the frame's position.

- DATA is a storage's raw bytes, written once until they change.
- OPER is one operation, as JSON. Each tensor has a dtype, a shape, strides and the position of its bytes. Its `view` is
  the number of its storage, its offset there, and its live strides if those differ. If it has `held`, its bytes are
  that many flat indices, and then their values.
- FLAG is the settings from here on, as JSON.
- INFO is the versions, devices, notes and what was left out, as JSON. The last one holds. The first `warm_up` records
  belong to step 0.

Four ops are not PyTorch's:

- `fpsim.output` has the tensors that a model returned, if operations read or made them.
- `fpsim.settings` has a module's numbers and flags when they change, or an optimiser's at each step. No text is kept.
- `fpsim.weights` has, at the end, the parameters and buffers that operations wrote to.
- `fpsim.compiled` has a compiled graph's results, with the uncompiled ones as its arguments.

That is version 3. Version 2 has no `view` and none of these four, and version 1 has no `held` either. A comparison
infers their views from positions, names and values.

The writer only appends frames, and then rewrites the preamble to say how long the file is. So a writer that dies
leaves a file at least as long as its preamble says, and a file that is shorter was cut afterwards.
"""

from __future__ import annotations

import math
import operator
import re
import struct
import zlib
from collections.abc import Sequence

from fpsim.files import Kind

# As in PNG, the high bit and the line ending show up a transfer that treated the file as text.
MAGIC = b"\x89FPSIM\r\n"
KIND = Kind("a capture", re.escape(MAGIC))
VERSION = 3
PREAMBLE = struct.Struct("<8sIQI")  # magic, version, length of the file, whether it is finished
FRAME = struct.Struct("<4sQ")  # kind, length of the contents
CHECKSUM = struct.Struct("<I")
FIRST_FRAME = PREAMBLE.size + CHECKSUM.size
FRAME_OVERHEAD = FRAME.size + CHECKSUM.size

DATA = b"DATA"
OPERATION = b"OPER"
FLAGS = b"FLAG"
SUMMARY = b"INFO"

# The summary's reasons for leaving an op out. The user chose the first two, and the third is followed by the limit.
OTHER_STEPS = "outside the chosen steps"
OTHER_MODULES = "outside the chosen modules"
CHOSEN = (OTHER_STEPS, OTHER_MODULES)
PAST_LIMIT = "past the size limit"

# Large contents are checked and compared a chunk at a time, so that memory stays flat.
CHUNK_BYTES = 2**20

FILE_BYTES = 2**40
# An optimiser's one call on every parameter of a large model describes some thousands of tensors.
JSON_BYTES = 2**23
# The float32 embedding of a model with 256,000 tokens and 4,096 features just fits.
TENSOR_BYTES = 2**32
# A batch may be a view of a data set that is mapped from a disk.
STORAGE_ELEMENTS = 2**48
DIMENSIONS = 32
NESTING = 4
NAME_LENGTH = 1_000
# A broadcast tensor takes no room in the file. Past this size it must, so that a small file cannot ask for much memory.
BROADCAST_ELEMENTS = 2**24

# These ops read only some elements of their first argument.
GATHERS = ("index", "_unsafe_index", "index_select", "gather", "take", "take_along_dim", "masked_select", "embedding")
# By op, the position of an argument that may be stored only in part. The ops after the gathers read none of its values.
PARTLY_READ = {
    **dict.fromkeys(GATHERS, 0),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"), 0),
    **dict.fromkeys(("type_as", "to"), 1),
}
# Each element of such an argument is stored with its flat index, a signed integer of this size.
INDEX_BYTES = 8

ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("uint16", "int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("uint32", "int32", "float32"), 4),
    **dict.fromkeys(("uint64", "int64", "float64", "complex64"), 8),
    "complex128": 16,
}


def preamble(length: int, finished: bool) -> bytes:
    """The start of a file of `length` bytes."""
    fields = PREAMBLE.pack(MAGIC, VERSION, length, finished)
    return fields + CHECKSUM.pack(zlib.crc32(fields))


def start_checksum(position: int, head: bytes) -> int:
    """A frame's checksum before its contents. It covers the position, so that frames cannot change places."""
    return zlib.crc32(position.to_bytes(8, "little") + head)


def packed_strides(shape: Sequence[int]) -> list[int]:
    """The strides of a contiguous tensor."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a strided tensor's first and its last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
