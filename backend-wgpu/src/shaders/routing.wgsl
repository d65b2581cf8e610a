// Reading what the router wrote. Visit v is token v / top_k at its (v % top_k)th expert.

struct Routing { offset: u32, stride: u32, top_k: u32, has_table: u32 }

const ABSENT = 0xffffffffu;

fn entry_of(visit: u32) -> u32 {
    let top_k = params.routing.top_k;
    return params.routing.offset + visit / top_k * params.routing.stride + visit % top_k;
}

fn expert_of(visit: u32) -> u32 {
    return u32(routing[entry_of(visit)]);
}

fn slot_of(expert: u32) -> u32 {
    if params.routing.has_table == 0u { return expert; }
    return table[expert];
}
