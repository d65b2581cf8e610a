// One workgroup for each expert gathers its visits into batches. Their order is a race, and no result depends on it.

struct Params { routing: Routing, visits: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> routing: array<f32>;
@group(0) @binding(1) var<storage, read> table: array<u32>;
// The number of batches, then for each its slot, its size and room for BATCH visits.
@group(0) @binding(2) var<storage, read_write> batches: array<atomic<u32>>;

const BATCH = 32u;
const THREADS = 128u;
var<workgroup> counted: atomic<u32>;
var<workgroup> first_batch: u32;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let slot = slot_of(group.x);
    if slot == ABSENT { return; }
    if thread == 0u { atomicStore(&counted, 0u); }
    workgroupBarrier();

    var own = 0u;
    for (var i = thread; i < params.visits; i += THREADS) { own += u32(expert_of(i) == group.x); }
    var place = atomicAdd(&counted, own);
    workgroupBarrier();
    let total = atomicLoad(&counted);
    if thread == 0u { first_batch = atomicAdd(&batches[0], (total + BATCH - 1u) / BATCH); }
    workgroupBarrier();

    for (var i = thread; i < params.visits; i += THREADS) {
        if expert_of(i) == group.x {
            let batch = 1u + (first_batch + place / BATCH) * (2u + BATCH);
            if place % BATCH == 0u {
                atomicStore(&batches[batch], slot);
                atomicStore(&batches[batch + 1u], min(BATCH, total - place));
            }
            atomicStore(&batches[batch + 2u + place % BATCH], i);
            place++;
        }
    }
}
