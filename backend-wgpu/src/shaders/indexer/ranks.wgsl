// What score_pools.wgsl and select_pools.wgsl share. A pool's *rank* is an integer that orders as its score does.

// The tokens of one launch. Each has `stride` words of the scratch buffer, which start with its pools' ranks.
struct Turn { position: u32, tokens: u32, pool: u32, stride: u32 }

// A token's complete pools.
fn candidates_of(token: u32) -> u32 {
    return (params.turn.position + token + 1u) / params.turn.pool;
}
