// Sums across a workgroup of THREADS, through its memory. All threads must call them.

var<workgroup> partial: array<f32, THREADS>;

// For the first eight threads: the sum over every eighth of the first `count` threads, from their own on.
fn shared_sum_by_row(value: f32, thread: u32, count: u32) -> f32 {
    if thread < count {
        partial[thread] = value;
    }
    workgroupBarrier();
    var total = 0.0;
    if thread < 8u {
        for (var other = thread; other < count; other += 8u) {
            total += partial[other];
        }
    }
    return total;
}

// For every thread: the sum over all.
fn sum_of_all(value: f32, thread: u32) -> f32 {
    let by_row = sum_by_row(value, thread);
    if thread < 8u {
        partial[thread] = by_row;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var row = 0u; row < 8u; row++) {
        total += partial[row];
    }
    return total;
}

// The same, where some thread may still be reading an earlier sum.
fn another_sum_of_all(value: f32, thread: u32) -> f32 {
    workgroupBarrier();
    return sum_of_all(value, thread);
}
