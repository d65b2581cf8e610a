// One workgroup multiplies 64 rows by a batch of 32 tokens, 32 columns at a time. Weights are unpacked once into
// workgroup memory, and each thread keeps 4 rows × 4 tokens in registers.

const ROWS = 64u;
// Nine quads for eight, so that neighbouring rows fall in different banks.
const PITCH = 9u;
var<workgroup> unpacked: array<vec4<Narrow>, ROWS * PITCH>;
var<workgroup> tokens: array<vec4<f32>, BATCH * PITCH>;

fn wide(at: u32) -> vec4<f32> {
    return vec4<f32>(unpacked[at]);
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let matrix = batch_weights(id.y);
    if matrix == NO_WEIGHTS { return; }
    let size = batch_size(id.y);

    // To load, a thread takes half a group of one row and a quarter of a group of one token. Beyond the last row or
    // token it repeats that one, and nothing is stored.
    let row = min(ROWS * id.x + thread % ROWS, params.shape.rows - 1u);
    let tile = tile_start(matrix, id.z, row / 8u);
    let token = input_start(id.z, input_of(batch_row(id.y, min(thread / 4u, size - 1u))));
    let own_rows = thread % 16u;
    let own_tokens = thread / 16u * 4u;

    var sums = mat4x4<f32>();
    for (var group = 0u; 32u * group < params.shape.cols; group++) {
        let opened = open_group(tile, row % 8u, group);
        for (var i = 0u; i < 4u; i++) {
            let quad = thread / ROWS * 4u + i;
            var value = vec4(0.0);
            if has_quad(group, quad) { value = unpack(opened, quad); }
            unpacked[thread % ROWS * PITCH + quad] = vec4<Narrow>(value);
        }
        for (var i = 0u; i < 2u; i++) {
            let quad = thread % 4u + 4u * i;
            var value = vec4(0.0);
            if has_quad(group, quad) { value = activations_at(token, group, quad); }
            tokens[thread / 4u * PITCH + quad] = value;
        }
        workgroupBarrier();
        if own_tokens < size {
            for (var quad = 0u; quad < 8u; quad++) {
                let w = own_rows * PITCH + quad;
                let x = own_tokens * PITCH + quad;
                let step = 16u * PITCH;
                sums += transpose(mat4x4(wide(w), wide(w + step), wide(w + 2u * step), wide(w + 3u * step)))
                    * mat4x4(tokens[x], tokens[x + PITCH], tokens[x + 2u * PITCH], tokens[x + 3u * PITCH]);
            }
        }
        workgroupBarrier();
    }

    store_patch(matrix, id, own_rows, own_tokens, sums);
}
