//! Every SIMD kernel that this processor can run, against the portable one.

use hotseat_backend_api::{HostBytes, Layout, Matrix};

use super::portable::Portable;
use super::*;

/// Every count that has a kernel of its own, and those around the sizes at which a panel is cut.
const TOKEN_COUNTS: [usize; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, PANEL / 2, PANEL / 2 + 1, PANEL];

fn simd() -> impl Iterator<Item = (KernelLevel, &'static dyn Kernels)> {
    KernelLevel::available().skip(1).map(|level| (level, level.kernels().unwrap()))
}

fn floats(count: usize, seed: u64) -> Vec<f32> {
    Matrix::random(DType::F32, count / 8, 8, seed).unwrap().to_f32()
}

fn assert_close(got: &[f32], want: &[f32], case: fmt::Arguments) {
    let largest = want.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    let agree = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-5 * largest);
    assert!(agree && largest > 0.0, "{case}: {got:?} is not {want:?}");
}

fn encoded(kernels: &dyn Kernels, format: Format, input: &[f32]) -> Vec<u32> {
    let mut out = vec![0; format.words(input.len())];
    kernels.encode(format, input, &mut out);
    out
}

/// A matrix of whole tiles, in the file's layout, and the same weights in every other form that they have.
fn forms(matrix: &Matrix) -> Vec<(Form, HostBytes)> {
    let mut forms =
        vec![(Form::Tiled, matrix.to_tiled().unwrap().bytes().clone()), (Form::Rows, matrix.bytes().clone())];
    forms.extend(matrix.widened().unwrap().wide().map(|wide| (Form::Wide, wide.clone())));
    forms
}

/// Each token's products with every row.
fn products(kernels: &dyn Kernels, weights: Weights, rows: usize, inputs: &[Vec<f32>]) -> Vec<f32> {
    let format = Format::for_weights(weights.dtype);
    let tokens: Vec<_> = inputs.iter().map(|input| encoded(&Portable, format, input)).collect();
    let tokens: Vec<_> = tokens.iter().map(Vec::as_slice).collect();
    let mut out = vec![[f32::NAN; TILE_ROWS]; tokens.len() * rows / TILE_ROWS];
    kernels.matmul(weights, &tokens, &mut out);
    out.concat()
}

fn assert_matmul_agrees(matrix: &Matrix, inputs: &[Vec<f32>]) {
    let dtype = matrix.dtype();
    let twin = products(&Portable, Weights { dtype, form: Form::Rows, bytes: matrix.bytes() }, matrix.rows(), inputs);
    for (form, bytes) in forms(matrix) {
        for (level, kernels) in simd() {
            let got = products(kernels, Weights { dtype, form, bytes: &bytes }, matrix.rows(), inputs);
            assert_close(&got, &twin, format_args!("{level}, {dtype}, {form:?}, {} tokens", inputs.len()));
        }
    }
}

#[test]
fn a_tokens_products_do_not_depend_on_its_company_or_on_the_weights_form() {
    const ROWS: usize = 72;
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    let inputs: Vec<_> = (0..PANEL as u64).map(|seed| floats(512, seed)).collect();
    for &dtype in DType::ALL {
        let matrix = Matrix::random(dtype, ROWS, 512, 1).unwrap();
        let forms = forms(&matrix);
        for level in KernelLevel::available() {
            let kernels = level.kernels().unwrap();
            let tiled = Weights { dtype, form: Form::Tiled, bytes: &forms[0].1 };
            let alone: Vec<f32> = inputs.chunks(1).flat_map(|token| products(kernels, tiled, ROWS, token)).collect();
            for (form, bytes) in &forms {
                for tokens in TOKEN_COUNTS {
                    let together = products(kernels, Weights { dtype, form: *form, bytes }, ROWS, &inputs[..tokens]);
                    let same = bits(&together) == bits(&alone[..tokens * ROWS]);
                    assert!(same, "{level}, {dtype}, {form:?}, {tokens} tokens");
                }
            }
        }
    }
}

#[test]
fn matmul_agrees_for_every_type_and_panel() {
    for &dtype in DType::ALL {
        for tokens in TOKEN_COUNTS.map(|tokens| tokens as u64) {
            let inputs: Vec<_> = (0..tokens).map(|seed| floats(768, seed)).collect();
            assert_matmul_agrees(&Matrix::random(dtype, 40, 768, tokens).unwrap(), &inputs);
        }
    }
}

#[test]
fn the_largest_quants_do_not_overflow() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_float()) {
        for fill in [0xff, 0x80, 0x7f] {
            let mut block = vec![fill; dtype.block_bytes()];
            let scales = match dtype {
                DType::Q6_K | DType::Q3_K | DType::IQ1_M => block.len() - 2..block.len(),
                DType::Q2_K => 80..84,
                DType::Q4_K | DType::Q5_K | DType::Q4_1 | DType::Q5_1 => 0..4,
                DType::MXFP4 => 0..1,
                DType::NVFP4 => 0..4,
                _ => 0..2,
            };
            block[scales].fill(if dtype == DType::MXFP4 { 0x70 } else { 0x20 });
            let bytes = HostBytes::copy_of(&block.repeat(8 * 256 / dtype.block_weights())).unwrap();
            let matrix = Matrix::new(dtype, 8, 256, Layout::Rows, bytes).unwrap();
            if matrix.to_f32().iter().sum::<f32>() != 0.0 {
                assert_matmul_agrees(&matrix, &[vec![1.0; 256]]);
                assert_matmul_agrees(&matrix, &[vec![1.0; 256], vec![-1.0; 256]]);
            }
        }
    }
}

/// Random matrices have only a few of the codes.
#[test]
fn every_scale_of_nvfp4_is_read_exactly() {
    let block = |code: u8, part: usize| {
        let mut block = [0x52; 36];
        block[..4].fill(0);
        block[part] = code;
        block
    };
    for code in 0..=u8::MAX {
        // The last rows have a scale that is not zero, for the codes that are.
        let rows: Vec<_> = (0..8).map(|row| block(if row < 7 { code } else { code & 0x78 | 1 }, row % 4)).collect();
        let bytes = HostBytes::copy_of(rows.as_flattened()).unwrap();
        assert_matmul_agrees(&Matrix::new(DType::NVFP4, 8, 64, Layout::Rows, bytes).unwrap(), &[vec![1.0; 64]]);
    }
}

#[test]
fn dots_agree_and_do_not_depend_on_their_company() {
    const QUERIES: usize = 13;
    for (dtype, width, key_stride, count) in
        [(DType::F16, 576, 576, 64), (DType::F16, 40, 48, 5), (DType::F32, 128, 136, 39)]
    {
        let keys = Matrix::random(dtype, count, key_stride, 1).unwrap();
        let queries = floats(QUERIES * width, 2);
        let scores = |kernels: &dyn Kernels, rows: usize| {
            let mut scores = vec![[f32::NAN; KV_BLOCK]; rows];
            kernels.dots(&Dots { queries: &queries, keys: keys.bytes(), dtype, count, key_stride, width }, &mut scores);
            Vec::from_iter(scores.iter().flat_map(|row| &row[..count]).copied())
        };
        for (level, kernels) in simd() {
            let all = scores(kernels, QUERIES);
            assert_close(&all, &scores(&Portable, QUERIES), format_args!("{level}, {dtype}, {width} wide"));
            for rows in 1..QUERIES {
                assert_eq!(scores(kernels, rows), all[..rows * count], "{level}, {dtype}, {rows} × {width}");
            }
        }
    }
}

#[test]
fn block_products_agree() {
    for (dtype, width, depth) in [(DType::F16, 64, 64), (DType::F16, 88, 5), (DType::F32, 128, 33)] {
        let block = Matrix::random(dtype, depth, width, 1).unwrap();
        for rows in 1..=13 {
            let factors = floats(rows * 72, 2);
            let product = BlockProduct {
                factors: &factors,
                factor_stride: 72,
                block: block.bytes(),
                block_stride: width,
                dtype,
                width,
                accumulate: rows % 2 == 0,
            };
            let sums = |kernels: &dyn Kernels| {
                let mut sums = floats(rows * width, 3);
                kernels.block_product(&product, &mut sums);
                sums
            };
            for (level, kernels) in simd() {
                assert_close(&sums(kernels), &sums(&Portable), format_args!("{level}, {dtype}, {rows} × {width}"));
            }
        }
    }
}

#[test]
fn element_wise_kernels_agree() {
    let results = |kernels: &dyn Kernels| {
        let (mut values, mut sums, mut running) = (floats(512, 1), floats(64, 2), [Softmax::EMPTY; 8]);
        let taps = [floats(512, 5), floats(512, 6)];
        kernels.convolve(&|tap| &taps[tap], &floats(1024, 7), &mut values);
        kernels.scale_row(&mut values[..509], 3.0);
        kernels.gate(hotseat_backend_api::op::Activation::Silu.into(), &mut values[..509], &floats(512, 3));
        kernels.add_scaled(&mut values[..509], 0.3, &floats(512, 4));
        kernels.fade_and_add_outer(&mut values[..440], 0.9, &floats(8, 8)[..5], &floats(88, 9));
        running[1].reference = 0.0;
        kernels.softmax_step(values.as_chunks_mut().0, &mut running, &mut sums);
        [values, sums, bytemuck::cast_slice(&running).to_vec()].concat()
    };
    let mut input = floats(1024, 5);
    input[..256].fill(0.0);
    for (level, kernels) in simd() {
        assert_close(&results(kernels), &results(&Portable), format_args!("{level}"));
        for format in Format::ROUNDED {
            assert_eq!(encoded(kernels, format, &input), encoded(&Portable, format, &input), "{level}, {format:?}");
        }
    }
}
