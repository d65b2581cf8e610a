// One block for each expert gathers its uses into batches. Their order is a race, and no result depends on it.
KERNEL(ROUTING_PARAMETERS, u32* batches, u32 uses) {
    __shared__ u32 counted, first_batch;
    const Routing routing = ROUTING;
    u32 slot = routing.slot(blockIdx.x), own = 0;
    if (slot == ABSENT) return;
    if (threadIdx.x == 0) counted = 0;
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += THREADS) own += routing.expert(use) == blockIdx.x;
    u32 place = atomicAdd(&counted, own);
    __syncthreads();
    if (threadIdx.x == 0) first_batch = atomicAdd(batches, (counted + BATCH - 1) / BATCH);
    __syncthreads();
    for (u32 use = threadIdx.x; use < uses; use += THREADS) {
        if (routing.expert(use) != blockIdx.x) continue;
        u32* batch = batches + 1 + (first_batch + place / BATCH) * (2 + BATCH);
        if (place % BATCH == 0) batch[0] = slot, batch[1] = min(BATCH, counted - place);
        batch[2 + place++ % BATCH] = use;
    }
}
