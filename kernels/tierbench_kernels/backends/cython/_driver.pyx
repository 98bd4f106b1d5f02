"""Runs a plan: stages the inputs of each block, and passes its tiles over each panel of weights."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from cython.parallel cimport prange
from libc.stdint cimport int32_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from interface cimport *

import os

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #endif
    #if defined(_OPENMP) && !defined(__clang__) && __GNUC__ >= 9
    #define end_idle_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define end_idle_threads()
    #endif
    """
    const bint HAS_OPENMP
    void end_idle_threads()
    const char* COMPILER_VERSION "TIERBENCH_COMPILER"
    const char* CYTHON_VERSION "TIERBENCH_CYTHON"
    void prefetch "__builtin_prefetch"(const void* address, int for_writing, int locality)

THREADED = HAS_OPENMP
ROWS = TILE_ROWS
VERSIONS = {"cython": CYTHON_VERSION.decode("ascii"), "compiler": COMPILER_VERSION.decode("ascii")}


def _before_fork():
    """In a child, GCC's runtime would wait for ever for its parent's threads. They restart on demand."""
    end_idle_threads()


os.register_at_fork(before=_before_fork)

cdef enum:
    SLACK_BYTES = 4 * CHUNK_VALUES  # the most that staging, or a lanewise tile, passes the end of a buffer by


# These are the rows of tables and the fields of dictionaries that window.py and schedule.py describe.
cdef struct Span:
    Index first
    Index count

cdef struct Block:
    Index first_pixel
    Index end_pixel
    Index first_line
    Index end_line

cdef struct Staging:
    bint in_place
    bint converts
    bint whole_lines
    int filler
    Index source_bytes
    Index group_stride
    Index line_stride
    Index pixel_stride
    Index pixel_bytes
    Index gathered_bytes
    Index staged_bytes
    Index column_bytes
    Pieces pieces

cdef struct Sizes:
    int threads
    Index blocks
    Index block_pixels
    Index block_lines
    Index bursts
    Index slice_bursts
    Index out_bytes
    Index out_group_stride
    Index out_stride

cdef struct Plan:
    const Functions* kernel
    Layout layout
    Staging staging
    Sizes sizes
    const Index* lines
    const Span* spans
    const Index* origins
    const Block* blocks
    const Run* runs
    const Burst* bursts
    const Index* borders
    const int32_t* corrections


cdef Byte* allocate(Index size) noexcept nogil:
    cdef void* memory = NULL
    if posix_memalign(&memory, CACHE_LINE, size):
        return NULL
    return <Byte*>memory


cdef inline Index with_slack(Index size) noexcept nogil:
    return (size + SLACK_BYTES + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef void gather_line(const Plan* plan, const Byte* source, Byte* target) noexcept nogil:
    """One group's channels of the pixels that the spans name, with the padding between them."""
    cdef const Staging* staging = &plan.staging
    cdef const Span* span = plan.spans
    cdef Byte* end = target + staging.gathered_bytes
    cdef Index size = staging.pixel_bytes, stride = staging.pixel_stride, i
    while target != end:
        if span.first < 0:
            memset(target, staging.filler, span.count * size)
        elif size == stride:
            memcpy(target, source + span.first * stride, span.count * size)
        else:
            for i in range(span.count):
                copy_few(target + i * size, source + (span.first + i) * stride, size)
        target += span.count * size
        span += 1


cdef inline void copy_few(Byte* target, const Byte* source, Index size) noexcept nogil:
    """memcpy, without the call for the narrow pixels of a grouped convolution."""
    if 16 <= size <= 32:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif 4 <= size <= 8:
        memcpy(target, source, 4)
        memcpy(target + size - 4, source + size - 4, 4)
    else:
        memcpy(target, source, size)


cdef void stage_block(
    const Plan* plan, const Block* block, const Byte* source, Index group, Byte* spare_line, Byte* window
) noexcept nogil:
    cdef const Staging* staging = &plan.staging
    cdef Index last_in_reach = staging.source_bytes - staging.gathered_bytes - CHUNK_VALUES
    cdef Index line, start
    cdef Byte* gathered
    cdef const Byte* values
    for line in range(block.first_line, block.end_line):
        start = group * staging.group_stride + plan.lines[line] * staging.line_stride
        values = gathered = spare_line if staging.converts else window
        if plan.lines[line] < 0:
            memset(gathered, staging.filler, staging.gathered_bytes)
        elif staging.converts and staging.whole_lines and start <= last_in_reach:
            values = source + start
        else:
            gather_line(plan, source + start, gathered)
        if staging.converts:
            plan.kernel.stage(plan.kernel.method, &staging.pieces, values, window)
        window += staging.staged_bytes


cdef void multiply_panel(
    const Plan* plan, const Block* block, const Byte* inputs, const Byte* panel, const Byte* weights_end,
    Byte* out, Index out_stride
) noexcept nogil:
    """A slice of the panel stays in cache for all of the block's tiles, which share prefetching the next."""
    cdef Index pixels = block.end_pixel - block.first_pixel
    cdef Index tiles = (pixels + TILE_ROWS - 1) // TILE_ROWS
    cdef Index step_bytes = plan.layout.step_bytes
    cdef Index out_lines = (4 * plan.layout.panel_columns + CACHE_LINE - 1) // CACHE_LINE
    cdef const Burst* last = plan.bursts + plan.sizes.bursts
    cdef Index index, pixel, row, line, ahead_bytes
    cdef Tile tile
    tile.vectors, tile.inputs, tile.runs, tile.out_stride = plan.layout.vectors, inputs, plan.runs, out_stride
    tile.offsets, tile.weights = panel, panel + plan.layout.header_bytes
    tile.ahead_stride = (step_bytes + tiles - 1) // tiles
    tile.bursts = plan.bursts
    while tile.bursts != last:
        tile.bursts_end = tile.bursts + min(plan.sizes.slice_bursts, last - tile.bursts)
        tile.ahead = <size_t>tile.weights + tile.bursts_end.step * step_bytes
        ahead_bytes = (tile.bursts_end.step - tile.bursts.step) * tile.ahead_stride
        for index in range(tiles):
            # Each prefetch of a page that is not mapped would walk the page tables.
            tile.ahead = min(tile.ahead, <size_t>weights_end - ahead_bytes - step_bytes)
            pixel = index * TILE_ROWS
            tile.rows = min(<Index>TILE_ROWS, pixels - pixel)
            tile.origins = plan.origins + block.first_pixel + pixel
            tile.out = out + pixel * out_stride
            for row in range(tile.rows):
                for line in range(out_lines):
                    prefetch(tile.out + row * out_stride + line * CACHE_LINE, 1, 3)
            plan.kernel.multiply(&tile)
            tile.ahead += ahead_bytes
        tile.bursts = tile.bursts_end


cdef void correct_borders(
    const Plan* plan, const Block* block, Index column, Index columns, Byte* out
) noexcept nogil:
    cdef const int32_t* correction
    cdef Index pixel, i
    for pixel in range(block.first_pixel, block.end_pixel):
        if plan.borders[pixel] >= 0:
            correction = plan.corrections + plan.borders[pixel] + column
            for i in range(columns):
                (<int32_t*>out)[i] += correction[i]
        out += plan.sizes.out_stride


cdef int run_share(
    const Plan* plan, int share, const Byte* source, const Byte* weights, Byte* output
) noexcept nogil:
    """One thread's run of the (group, block, panel) units, or 1 if there is no memory for its scratch."""
    cdef const Layout* layout = &plan.layout
    cdef const Staging* staging = &plan.staging
    cdef const Sizes* sizes = &plan.sizes
    cdef Index spare_stride = 4 * layout.panel_columns
    cdef Index line_bytes = with_slack(staging.gathered_bytes if staging.converts else 0)
    cdef Index window_bytes = with_slack(0 if staging.in_place else sizes.block_lines * staging.staged_bytes)
    cdef Byte* spare_line = allocate(line_bytes + window_bytes + sizes.block_pixels * spare_stride)
    if spare_line == NULL:
        return 1
    cdef Byte* window = spare_line + line_bytes
    cdef Byte* spare_out = window + window_bytes  # for a last panel that is wider than the output
    cdef Index units = layout.groups * sizes.blocks * layout.panels
    cdef Index unit, group, panel, column, columns, pixel, staged_group = -1
    cdef const Block* block
    cdef const Block* staged = plan.blocks
    cdef const Byte* inputs
    cdef const Byte* packed
    cdef const Byte* weights_end = weights + layout.groups * layout.panels * layout.panel_bytes
    cdef Byte* out
    for unit in range(units * share // sizes.threads, units * (share + 1) // sizes.threads):
        group, panel = unit // layout.panels // sizes.blocks, unit % layout.panels
        block = plan.blocks + unit // layout.panels % sizes.blocks
        column = panel * layout.panel_columns
        columns = min(layout.panel_columns, layout.columns - column)
        if staging.in_place:
            inputs = source + group * staging.group_stride
        else:
            if group != staged_group or block.end_line > staged.end_line:
                stage_block(plan, block, source, group, spare_line, window)
                staged, staged_group = block, group
            inputs = window - staged.first_line * staging.staged_bytes + column * staging.column_bytes
        packed = weights + (group * layout.panels + panel) * layout.panel_bytes
        out = output + group * sizes.out_group_stride + block.first_pixel * sizes.out_stride + 4 * column
        if columns == layout.panel_columns:
            multiply_panel(plan, block, inputs, packed, weights_end, out, sizes.out_stride)
        else:
            multiply_panel(plan, block, inputs, packed, weights_end, spare_out, spare_stride)
            for pixel in range(block.end_pixel - block.first_pixel):
                copy_few(out + pixel * sizes.out_stride, spare_out + pixel * spare_stride, 4 * columns)
        if plan.borders != NULL:
            correct_borders(plan, block, group * layout.columns + column, columns, out)
    free(spare_line)
    return 0


cdef int run_shares(const Plan* plan, const Byte* source, const Byte* weights, Byte* output) noexcept nogil:
    cdef int share, failures = 0
    if plan.sizes.threads == 1:
        return run_share(plan, 0, source, weights, output)
    for share in prange(plan.sizes.threads, num_threads=plan.sizes.threads, schedule="static"):
        failures += run_share(plan, share, source, weights, output)
    return failures


cdef void pack_panels(const Plan* plan, const Byte* source, Byte* packed) noexcept nogil:
    cdef const Layout* layout = &plan.layout
    cdef Index value_bytes = 1 if plan.staging.converts else 4
    cdef Index panel, column
    for panel in prange(layout.groups * layout.panels, num_threads=plan.sizes.threads, schedule="static"):
        column = panel % layout.panels * layout.panel_columns
        plan.kernel.pack(
            plan.kernel.method,
            layout,
            source + panel // layout.panels * layout.group_stride + column * value_bytes,
            min(layout.panel_columns, layout.columns - column),
            packed + panel * layout.panel_bytes,
        )


cdef Byte* address(object array, Index size=-1, int flags=PyBUF_SIMPLE) except NULL:
    """The memory of a contiguous array, which is valid for as long as the caller holds the array."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, flags)
    cdef Byte* memory = <Byte*>view.buf
    cdef Index found = view.len
    PyBuffer_Release(&view)
    if size >= 0 and found != size:
        raise ValueError(f"cython: this step needs an array of {size} bytes, not {found}")
    return memory


cdef class Product:
    """One planned problem. It never changes, so any number of threads may call it."""

    cdef Plan plan
    cdef object tables  # keeps the plan's pointers alive
    cdef Index weight_bytes
    cdef Index packed_bytes

    def __init__(self, functions, layout, window, schedule, borders):
        self.tables = window, schedule, borders
        self.weight_bytes, self.packed_bytes = layout.source_bytes, layout.packed_bytes
        self.plan.kernel = <const Functions*>PyCapsule_GetPointer(functions, "Functions")
        self.plan.layout, self.plan.staging, self.plan.sizes = vars(layout), window.staging, schedule.sizes
        self.plan.lines = <const Index*>address(window.lines)
        self.plan.spans = <const Span*>address(window.spans)
        self.plan.origins = <const Index*>address(window.origins)
        self.plan.blocks = <const Block*>address(schedule.blocks)
        self.plan.runs = <const Run*>address(schedule.runs)
        self.plan.bursts = <const Burst*>address(schedule.bursts)
        if borders is not None:
            self.plan.borders = <const Index*>address(borders.starts)
            self.plan.corrections = <const int32_t*>address(borders.corrections)

    def pack(self, weights, packed):
        cdef const Byte* source = address(weights, self.weight_bytes)
        cdef Byte* target = address(packed, self.packed_bytes, PyBUF_WRITABLE)
        with nogil:
            pack_panels(&self.plan, source, target)

    def run(self, inputs, packed, output):
        self.multiply(inputs, address(packed, self.packed_bytes), output)

    def pack_and_run(self, inputs, weights, output):
        cdef const Byte* source = address(weights, self.weight_bytes)
        cdef Byte* packed = allocate(self.packed_bytes)
        if packed == NULL:
            raise MemoryError(f"cython: no memory to pack {self.packed_bytes} bytes of weights")
        try:
            with nogil:
                pack_panels(&self.plan, source, packed)
            self.multiply(inputs, packed, output)
        finally:
            free(packed)

    cdef multiply(self, inputs, const Byte* packed, output):
        cdef const Byte* source = address(inputs, self.plan.staging.source_bytes)
        cdef Byte* target = address(output, self.plan.sizes.out_bytes, PyBUF_WRITABLE)
        cdef int failures
        with nogil:
            failures = run_shares(&self.plan, source, packed, target)
        if failures:
            raise MemoryError("cython: no memory to stage the inputs")
