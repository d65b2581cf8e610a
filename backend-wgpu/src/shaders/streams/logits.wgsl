// Reading an `op::StreamLogits`. `count` is the logits of one token.
struct Logits { raw: Rows, affine_offset: u32, count: u32 }

@group(0) @binding(2) var<storage, read> raw_logits: array<f32>;
@group(0) @binding(3) var<storage, read> affine: array<f32>;

fn logit_at(row: u32, index: u32) -> f32 {
    let factor = params.logits.affine_offset + index;
    return affine[factor] * raw_logits[place_in(params.logits.raw, row, index)] + affine[factor + params.logits.count];
}
