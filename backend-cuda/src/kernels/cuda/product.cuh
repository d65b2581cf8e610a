// What all products with tiled weights share. Matrices lie in slots: a routed product has one for each expert, and a
// dense one has one for each head, along the grid's third dimension, with columns of its own in input and output.
using Type = WEIGHT_TYPE;

// `biases` and `factors` lie in the slots too, and may be null. Gate and up may be one matrix, so the rows from
// `second_factor_row` on take a second factor.
#define PRODUCT_PARAMETERS                                                                                         \
    const u8* weights, const u8* biases, const u8* factors, u32 second_factor_row, u32 slot_bytes, u32 tile_bytes, \
        u32 rows, u32 cols, float* output, u32 output_stride, float scale, u32 accumulate
#define PRODUCT                                                                       \
    Product{weights, biases, factors, second_factor_row, slot_bytes, tile_bytes, rows, \
            output, output_stride, scale, accumulate}

struct Product {
    const u8 *weights, *biases, *factors;
    u32 second_factor_row, slot_bytes, tile_bytes, rows;
    float* output;
    u32 output_stride;
    float scale;
    u32 accumulate;

    // The tile that holds a row. For a row beyond the last it is the last, whose products `store` then drops.
    INLINE const u32* tile(u32 slot, u32 row) const {
        return reinterpret_cast<const u32*>(weights + u64(slot) * slot_bytes + u64(min(row, rows - 1) / 8) * tile_bytes);
    }

    INLINE float* result(u32 output_row, u32 row) const {
        return output + output_row * output_stride + blockIdx.z * rows + row;
    }

    // What a result starts from: the bias, and what the output holds if the product is added to it.
    INLINE float base(u32 slot, u32 output_row, u32 row) const {
        if (row >= rows) return 0;
        const float bias = biases ? reinterpret_cast<const float*>(biases + u64(slot) * slot_bytes)[row] : 0;
        return scale * bias + (accumulate ? *result(output_row, row) : 0.0f);
    }

    // What a row's products are multiplied by.
    INLINE float factor(u32 slot, u32 row) const {
        if (!factors) return scale;
        return scale * reinterpret_cast<const float*>(factors + u64(slot) * slot_bytes)[row >= second_factor_row];
    }

    INLINE void store(u32 output_row, u32 row, float value) const {
        if (row < rows) *result(output_row, row) = value;
    }
};

