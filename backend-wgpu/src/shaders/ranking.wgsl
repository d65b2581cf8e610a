// What both routers share. An expert's place is the number of experts that beat it, which needs no sort.

const THREADS = 128u;
var<workgroup> keys: array<i32, EXPERTS>;

// An integer that orders like the float, so that even NaNs give every expert a place of its own.
fn key_of(score: f32) -> i32 {
    let bits = bitcast<i32>(score);
    return select(bits, -(bits & 0x7fffffff), bits < 0);
}

fn beats(key: i32, id: u32, other_key: i32, other_id: u32) -> bool {
    return key > other_key || (key == other_key && id < other_id);
}

fn place_of(expert: u32) -> u32 {
    let key = keys[expert];
    var place = 0u;
    for (var other = 0u; other < EXPERTS; other++) { place += u32(beats(keys[other], other, key, expert)); }
    return place;
}
