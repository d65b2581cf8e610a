// One workgroup joins the splits' results for DIMS dimensions of one head of one token. Its threads form TEAMS teams,
// which share the splits out: a long context has many, and each read waits for memory.

struct Params { output_offset: u32, output_stride: u32, splits: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> partials: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

const TEAMS = 128u / DIMS;

// A running softmax: the weighted sum and the total weight, both relative to the largest score.
struct Merged { largest: f32, sum: f32, total: f32 }
var<workgroup> by_team: array<array<Merged, DIMS>, TEAMS>;

fn join(a: Merged, b: Merged) -> Merged {
    let largest = max(a.largest, b.largest);
    let a_share = exp(a.largest - largest);
    let b_share = exp(b.largest - largest);
    return Merged(largest, a_share * a.sum + b_share * b.sum, a_share * a.total + b_share * b.total);
}

@compute @workgroup_size(DIMS, TEAMS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
    let dimension = id.z * DIMS + thread.x;
    let first = (id.y * HEADS + id.x) * params.splits * PARTIAL;
    var merged = Merged(-1e30, 0.0, 0.0);
    for (var split = thread.y; split < params.splits; split += TEAMS) {
        let part = first + split * PARTIAL;
        let sum = partials[part + min(dimension, VALUE_DIM - 1u)];
        merged = join(merged, Merged(partials[part + VALUE_DIM], sum, partials[part + VALUE_DIM + 1u]));
    }
    by_team[thread.y][thread.x] = merged;
    workgroupBarrier();

    if thread.y == 0u && dimension < VALUE_DIM {
        for (var team = 1u; team < TEAMS; team++) { merged = join(merged, by_team[team][thread.x]); }
        let head_start = params.output_offset + id.y * params.output_stride + id.x * VALUE_DIM;
        output[head_start + dimension] = merged.sum / merged.total;
    }
}
