// Reading what the router wrote. Use u is token u / top_k at its (u % top_k)th expert.
#define ROUTING_PARAMETERS const float* chosen, u32 chosen_stride, u32 top_k, const u32* table, u32 experts
#define ROUTING Routing{chosen, chosen_stride, top_k, table, experts}

constexpr u32 ABSENT = 0xffffffff;
// A list of batches is their number, and then for each its slot, its size and room for this many uses.
constexpr u32 BATCH = 32;

struct Routing {
    const float* chosen;
    u32 stride, top_k;
    const u32* table;
    u32 experts;

    INLINE const float* entry(u32 use) const { return chosen + use / top_k * stride + use % top_k; }
    INLINE u32 expert(u32 use) const { return u32(*entry(use)); }
    INLINE float weight(u32 use) const { return entry(use)[top_k]; }
    INLINE u32 slot(u32 expert) const { return expert >= experts ? ABSENT : table ? table[expert] : expert; }
};

