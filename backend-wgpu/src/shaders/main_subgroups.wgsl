// Threads are numbered by subgroup and lane, since nothing else promises which threads share a subgroup. That takes
// full subgroups of at least eight; with any others, `width` is 8 and no lane is exchanged.

var<private> width: u32;

fn sum_by_row(value: f32, thread: u32) -> f32 {
    var sum = value;
    for (var distance = 8u; distance < width; distance *= 2u) {
        sum += subgroupShuffleXor(sum, distance);
    }
    let place = select(THREADS, thread / width * 8u + thread % 8u, thread % width < 8u);
    return shared_sum_by_row(sum, place, THREADS / width * 8u);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(num_subgroups) subgroups: u32,
) {
    let usable = size >= 8u && size * subgroups == THREADS;
    width = select(8u, size, usable);
    run(id, select(index, subgroup * size + lane, usable));
}
