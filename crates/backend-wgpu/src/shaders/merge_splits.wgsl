// One workgroup joins the splits' results for one head of one token.

struct Params { output_offset: u32, output_stride: u32, splits: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> partials: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = (id.y * HEADS + id.x) * params.splits * PARTIAL;
    let end = first + params.splits * PARTIAL;
    var largest = partials[first + VALUE_DIM];
    for (var part = first; part < end; part += PARTIAL) { largest = max(largest, partials[part + VALUE_DIM]); }

    for (var dimension = thread; dimension < VALUE_DIM; dimension += 64u) {
        var sum = 0.0;
        var total = 0.0;
        for (var part = first; part < end; part += PARTIAL) {
            let share = exp(partials[part + VALUE_DIM] - largest);
            sum += share * partials[part + dimension];
            total += share * partials[part + VALUE_DIM + 1u];
        }
        output[params.output_offset + id.y * params.output_stride + id.x * VALUE_DIM + dimension] = sum / total;
    }
}
