// One thread stores four dimensions of one token's key, rotated, and of its value.

struct Params { rope: Rope }
var<immediate> params: Params;
@group(0) @binding(2) var<storage, read_write> keys: array<u32>;
@group(0) @binding(3) var<storage, read_write> values: array<u32>;

fn one_of(is_key: bool, token: u32, head: u32, dimension: u32) -> f32 {
    if is_key { return rotated(token, key_column(head, dimension), dimension); }
    return qkv[qkv_at(token, value_column(head, dimension))];
}

fn four_of(is_key: bool, token: u32, head: u32, quad: u32) -> vec4<f32> {
    let first = 4u * quad;
    return vec4(
        one_of(is_key, token, head, first), one_of(is_key, token, head, first + 1u),
        one_of(is_key, token, head, first + 2u), one_of(is_key, token, head, first + 3u),
    );
}

fn put(is_key: bool, token: u32, head: u32, word: u32, bits: u32) {
    let blocks = params.rope.capacity_blocks;
    let slot = (params.rope.position + token) % (blocks * BLOCK);
    if is_key {
        keys[key_start(blocks, head, slot) + word * KEY_GAP] = bits;
    } else {
        values[value_start(blocks, head, slot) + word] = bits;
    }
}

// Two halves in a word. WGSL leaves open what packing makes of a number that is too large for a half, and a GPU that
// gave the largest half would go on with wrong keys. An infinity reaches the logits, and is reported.
fn halves_of(pair: vec2<f32>) -> u32 {
    const LARGEST_HALF = 65504.0;
    const INFINITE_HALVES = 0x7c007c00u;
    return select(pack2x16float(pair), INFINITE_HALVES, any(abs(pair) > vec2(LARGEST_HALF)));
}

// A float's bits without its sign. Compared by these, a NaN is the largest, and so reaches the scale and is reported.
const MAGNITUDE = 0x7fffffffu;

// The Q4_0 scale of the 32 dimensions around a quad: the first of the largest magnitude, divided by −8.
fn scale_of_nibbles(is_key: bool, token: u32, head: u32, quad: u32) -> f32 {
    var extreme = 0.0;
    for (var i = 0u; i < 32u; i++) {
        let value = one_of(is_key, token, head, quad / 8u * 32u + i);
        extreme = select(extreme, value, (bitcast<u32>(value) & MAGNITUDE) > (bitcast<u32>(extreme) & MAGNITUDE));
    }
    return -0.125 * extreme;
}

fn nibbles_of(four: vec4<f32>, scale: f32) -> u32 {
    // A scale that is too small to divide by is zero as a half, so that the quants do not matter.
    let divisor = select(scale, 1.0, abs(scale) < 1e-30);
    let quants = vec4<u32>(clamp(four / divisor + 8.5, vec4(0.0), vec4(15.0)));
    return quants.x | (quants.y << 4u) | (quants.z << 8u) | (quants.w << 12u);
}

// Two quads share a word of quants, and sixteen a word of scales. The first of them writes it.
fn store_nibbles(is_key: bool, token: u32, head: u32, quad: u32) {
    if quad % 2u == 1u { return; }
    let scale = scale_of_nibbles(is_key, token, head, quad);
    let low = nibbles_of(four_of(is_key, token, head, quad), scale);
    let high = nibbles_of(four_of(is_key, token, head, quad + 1u), scale);
    put(is_key, token, head, quad / 2u, low | (high << 16u));
    if quad % 16u == 0u {
        let dims = select(VALUE_DIM, DIM, is_key);
        var next_scale = 0.0;
        if quad + 8u < dims / 4u { next_scale = scale_of_nibbles(is_key, token, head, quad + 8u); }
        put(is_key, token, head, dims / 8u + quad / 16u, halves_of(vec2(scale, next_scale)));
    }
}

fn store(is_key: bool, kind: u32, token: u32, head: u32, quad: u32) {
    let four = four_of(is_key, token, head, quad);
    if kind == F32 {
        for (var i = 0u; i < 4u; i++) {
            put(is_key, token, head, 4u * quad + i, bitcast<u32>(four[i]));
        }
    } else if kind == F16 {
        put(is_key, token, head, 2u * quad, halves_of(four.xy));
        put(is_key, token, head, 2u * quad + 1u, halves_of(four.zw));
    } else if kind == Q4_0 {
        store_nibbles(is_key, token, head, quad);
    } else {
        var most = vec4(bitcast<u32>(1e-30f));
        for (var i = 0u; i < 8u; i++) {
            most = max(most, bitcast<vec4<u32>>(four_of(is_key, token, head, quad / 8u * 8u + i)) & vec4(MAGNITUDE));
        }
        let largest = bitcast<f32>(max(max(most.x, most.y), max(most.z, most.w)));
        put(is_key, token, head, quad, pack4x8snorm(four / largest));
        if quad % 8u == 0u {
            put(is_key, token, head, select(VALUE_DIM, DIM, is_key) / 4u + quad / 8u, bitcast<u32>(largest));
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x / (DIM / 4u);
    let quad = id.x % (DIM / 4u);
    if head < KV_HEADS {
        store(true, KEY_TYPE, id.y, head, quad);
        if !VALUES_IN_KEYS && quad < VALUE_DIM / 4u { store(false, VALUE_TYPE, id.y, head, quad); }
    }
}
