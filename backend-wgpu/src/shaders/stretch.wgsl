// How the light kernels write their results: a workgroup takes a stretch of one row, and each thread every THREADSth
// value of that. The kernel gives `fn produce(row, column) -> f32`, which stores a value and returns it. Either
// rounding.wgsl or no_rounding.wgsl says what else becomes of the values.

const VALUES_PER_THREAD = 8u;
const STRETCH = VALUES_PER_THREAD * THREADS;

// The stretch starts at column `first`, and stops short at `end`. All threads must call it.
fn produce_stretch(row: u32, first: u32, end: u32, thread: u32) {
    let count = min(STRETCH, end - first);
    for (var turn = 0u; turn < VALUES_PER_THREAD; turn++) {
        let i = turn * THREADS + thread;
        if i < count {
            stage(i, produce(row, first + i));
        }
    }
    round_staged(row, first, count, thread);
}

// All threads must call it.
fn produce_columns(row: u32, start: u32, end: u32, thread: u32) {
    for (var first = start; first < end; first += STRETCH) {
        produce_stretch(row, first, end, thread);
    }
}
