"""Small kernels written in PTX by hand, run on both engines."""

import numpy as np

import fpsim

SMALL = fpsim.Device("small", sms=2, warps_per_sm=8, blocks_per_sm=2)

# Each kernel starts with %t its thread, %b its block, %i its place in the grid, and %x and %out two arrays.
# %at_x and %at_out point at word %i of those. Lines of the body are lines 1, 2, ... of "k.cu".
_KERNEL = """.version 8.0
.target sm_80
.address_size 64
.file 1 "k.cu"
{before}
.visible .entry k(.param .u64 px, .param .u64 pout) {{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %b, %i; .reg .b64 %d<8>, %x, %out, %at_x, %at_out;
ld.param.u64 %x, [px]; ld.param.u64 %out, [pout];
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %i, %ntid.x; mad.lo.u32 %i, %b, %i, %t;
mad.wide.u32 %at_x, %i, 4, %x; mad.wide.u32 %at_out, %i, 4, %out;
{body}
}}
"""


def kernel(body, before=""):
    lines = (f".loc 1 {number} 0\n{line}" for number, line in enumerate(body.strip().splitlines(), 1))
    return fpsim.load_kernel(_KERNEL.format(before=before, body="\n".join(lines)))


def run(body, x=None, out=None, *, before="", grid=1, block=32, **options):
    x = np.zeros(grid * block, np.uint32) if x is None else x
    out = np.zeros(grid * block, np.uint32) if out is None else out
    return fpsim.launch(kernel(body, before), x, out, grid=grid, block=block, **{"device": SMALL, **options})


def agreed(body, *arrays, engine="lockstep", **options):
    """`out`, on which the engines agree, as on the schedule and the counts. `engine` is auto's choice."""
    quick, stepped = (run(body, *arrays, engine=name, **options) for name in ("auto", "stepped"))
    assert (quick.engine, stepped.stats.races) == (engine, ())
    assert [out.tobytes() for out in quick.outputs] == [out.tobytes() for out in stepped.outputs]
    assert quick.schedule.warp_end.tolist() == stepped.schedule.warp_end.tolist()
    assert (quick.stats, quick.approximate) == (stepped.stats, stepped.approximate)
    return quick.outputs[-1]
