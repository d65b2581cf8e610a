// One workgroup multiplies one tile by one token: 8 rows, each shared among 16 threads.

const LANES = 16u;
var<workgroup> partial: array<f32, 8u * LANES>;

@compute @workgroup_size(8u * LANES)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let matrix = weights_of(id.y);
    if matrix == NO_WEIGHTS { return; }
    let tile = matrix + id.x * params.shape.tile_words;
    let token = input_start(input_of(id.y));

    var sums = vec4(0.0);
    for (var group = thread / 8u; 32u * group < params.shape.cols; group += LANES) {
        let opened = open_group(tile, thread % 8u, group);
        for (var quad = 0u; quad < 8u; quad++) {
            if has_quad(group, quad) { sums += unpack(opened, quad) * input[token + 8u * group + quad]; }
        }
    }
    partial[thread] = dot(sums, vec4(1.0));
    workgroupBarrier();
    if thread < 8u {
        var total = 0.0;
        for (var lane = 0u; lane < LANES; lane++) { total += partial[8u * lane + thread]; }
        store(id.y, 8u * id.x + thread, total);
    }
}
