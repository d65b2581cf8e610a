fn sum_by_row(value: f32, thread: u32) -> f32 {
    return shared_sum_by_row(value, thread, THREADS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    run(id, thread);
}
