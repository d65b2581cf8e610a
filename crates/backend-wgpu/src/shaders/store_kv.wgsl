// One thread stores one pair of one token's key, rotated, and of its value.

struct Params { rope: Rope }
var<immediate> params: Params;

@group(0) @binding(2) var<storage, read_write> keys: array<u32>;
@group(0) @binding(3) var<storage, read_write> values: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= KV_HEADS * PAIRS { return; }
    let head = id.x / PAIRS;
    let pair = id.x % PAIRS;
    let position = params.rope.position + id.y;

    let key = vec2(rotated(id.y, HEADS + head, 2u * pair), rotated(id.y, HEADS + head, 2u * pair + 1u));
    let k = key_index(params.rope.capacity_blocks, head, position, pair);
    if HALF_KEYS {
        keys[k] = pack2x16float(key);
    } else {
        keys[2u * k] = bitcast<u32>(key.x);
        keys[2u * k + 1u] = bitcast<u32>(key.y);
    }

    let source = head_start(id.y, HEADS + KV_HEADS + head) + 2u * pair;
    let value = vec2(qkv[source], qkv[source + 1u]);
    let v = value_index(params.rope.capacity_blocks, head, position, pair);
    if HALF_VALUES {
        values[v] = pack2x16float(value);
    } else {
        values[2u * v] = bitcast<u32>(value.x);
        values[2u * v + 1u] = bitcast<u32>(value.y);
    }
}
