//! The shapes that models give each family of kernels.
//!
//! They are those of GPT-2, BERT, SmolLM2-135M, Llama 3 8B, Qwen2 7B, ViT, ResNet-50, MobileNetV2 and
//! ConvNeXt, in training and in decoding, at the batches that a GPU takes. The budget cuts them down.

use opdock::check::axes::ALONG;
use opdock::check::work::factors;

use super::calls::{self, Builder};

pub(super) struct Family {
    pub(super) shapes: &'static [&'static [i64]],
    /// How many of the last shapes take long just to be copied. They have one case fewer.
    pub(super) heavy: usize,
    /// The extents that a budget may cut, the first to go first.
    pub(super) cut: &'static [usize],
    /// The extents that are also drawn just off their tiles.
    pub(super) varied: &'static [usize],
    /// How many cases each shape has in f32, and in a half type. The first is the shape as it is, the
    /// second has all extents off, and the third has one. A lone case is either of the first two.
    pub(super) copies: [usize; 2],
    /// The oracle's seconds for a shape's second case in f32, and for any other.
    pub(super) seconds: [f64; 2],
    pub(super) build: fn(&mut Builder, &[i64]) -> Option<()>,
}

const ORDINARY: Family = Family {
    shapes: &[],
    heavy: 0,
    cut: &[],
    varied: &[],
    copies: [2, 2],
    seconds: [0.3, 0.2],
    build: |_, _| None,
};

/// The batch, the rows, the depth and the columns.
#[rustfmt::skip]
static PRODUCTS: Family = Family {
    shapes: &[
        // Linear layers, forward and backward.
        &[1, 8192, 768, 768], &[1, 1024, 768, 3072], &[1, 1024, 3072, 768], &[1, 768, 8192, 768],
        &[1, 512, 2048, 2048], &[1, 1280, 1280, 1280], &[1, 512, 4096, 4096],
        // Decoding.
        &[1, 1, 14336, 1024], &[1, 4, 4096, 4096], &[1, 16, 8192, 1024], &[32, 1, 128, 4096], &[32, 1, 4096, 128],
        // Attention's two products.
        &[96, 1024, 64, 1024], &[96, 1024, 1024, 64], &[384, 197, 64, 197],
        // Convolutions.
        &[1, 64, 576, 25088], &[1, 100_352, 64, 64], &[1, 64, 100_352, 256], &[16, 512, 1024, 196],
        // The widest layers and the vocabularies, in training and in decoding.
        &[1, 512, 14336, 4096], &[1, 1024, 768, 50257], &[1, 1024, 50257, 768], &[1, 1, 4096, 14336],
        &[1, 1, 128, 128_256], &[1, 128, 64, 128_256],
    ],
    heavy: 6,
    cut: &[0, 1],
    varied: &[1, 2, 3, 0],
    copies: [3, 2],
    build: calls::product,
    ..ORDINARY
};

/// The rows, the depth and the columns of linear layers with quantized weights, mostly in decoding.
#[rustfmt::skip]
static QUANTIZED: Family = Family {
    shapes: &[
        &[1, 4096, 4096], &[1, 14336, 1024], &[4, 2048, 4096], &[16, 4096, 1024], &[512, 1536, 1536],
        &[1, 256, 128_256],
    ],
    heavy: 0,
    cut: &[0],
    varied: &[0, 1, 2],
    copies: [2, 1],
    build: calls::quantized,
    ..ORDINARY
};

/// The images, the groups, a group's channels and filters, the height and width, the kernel and the
/// stride, which is negative for a transposed convolution.
#[rustfmt::skip]
static CONVOLUTIONS: Family = Family {
    shapes: &[
        &[32, 1, 3, 64, 224, 224, 7, 2], &[32, 1, 64, 64, 56, 56, 3, 1], &[32, 1, 64, 256, 56, 56, 1, 1],
        &[32, 1, 128, 128, 56, 56, 3, 2], &[32, 1, 256, 512, 56, 56, 1, 2], &[64, 1, 256, 256, 14, 14, 3, 1],
        &[64, 1, 512, 512, 7, 7, 3, 1], &[128, 1, 2048, 512, 7, 7, 1, 1], &[64, 1, 512, 2048, 7, 7, 1, 1],
        &[4, 1, 512, 256, 32, 32, 3, 1], &[16, 1, 16, 96, 112, 112, 1, 1], &[2, 1, 16, 32, 320, 320, 3, 1],
        &[16, 1, 3, 768, 224, 224, 16, 16], &[16, 32, 4, 4, 56, 56, 3, 1], &[8, 1, 256, 128, 32, 32, 4, -2],
        // Depthwise.
        &[8, 96, 1, 1, 112, 112, 3, 2], &[16, 144, 1, 1, 56, 56, 3, 1], &[128, 960, 1, 1, 7, 7, 3, 1],
        &[16, 384, 1, 1, 28, 28, 7, 1], &[2, 32, 1, 1, 300, 300, 3, 1],
    ],
    cut: &[0, 3, 4],
    varied: &[2, 3, 4, 5, 1, 0],
    build: calls::convolution,
    ..ORDINARY
};

static CONVOLUTIONS_BACKWARD: Family = Family { copies: [1, 1], ..CONVOLUTIONS };

/// The batch, the heads of keys, the query heads for each, the queries, the keys, the features, and
/// a [`Hiding`](calls::Hiding). With 0 for the keys, they are as many as the queries.
#[rustfmt::skip]
static ATTENTION: Family = Family {
    shapes: &[
        &[8, 12, 1, 1024, 0, 64, 1], &[4, 3, 3, 512, 0, 64, 1], &[2, 8, 4, 512, 0, 128, 1],
        &[1, 4, 1, 4096, 0, 64, 1], &[32, 12, 1, 512, 0, 64, 2], &[4, 16, 1, 577, 0, 80, 0],
        &[1, 16, 1, 4096, 4096, 64, 0], &[2, 2, 4, 256, 2048, 256, 2], &[1, 2, 1, 512, 0, 64, 3],
        // Decoding.
        &[32, 8, 4, 1, 4096, 128, 0], &[1, 3, 3, 1, 16384, 64, 2], &[64, 12, 1, 1, 1024, 64, 2],
        &[8, 4, 7, 1, 1024, 128, 0], &[8, 3, 3, 2, 2048, 64, 2],
    ],
    heavy: 0,
    cut: &[0, 1, 3, 2, 4],
    varied: &[3, 4],
    copies: [2, 1],
    seconds: [2.5, 0.5],
    build: calls::attention,
};

/// Decoding has no backward pass.
static ATTENTION_BACKWARD: Family = Family {
    shapes: ATTENTION.shapes.split_at(9).0,
    copies: [1, 1],
    seconds: [0.9, 0.3],
    ..ATTENTION
};

/// The extents before, along and after the dimension that is normalized, reduced, scanned or sorted.
#[rustfmt::skip]
pub(super) static ROWS: Family = Family {
    shapes: &[
        &[8192, 768, 1], &[12288, 1024, 1], &[2048, 4096, 1], &[1024, 14336, 1], &[512, 50257, 1],
        &[32, 128_256, 1], &[1, 4096, 1], &[131_072, 64, 1], &[2, 1 << 21, 1],
        &[1, 8192, 3072], &[1, 100_352, 64], &[64, 256, 784],
    ],
    cut: &[0, 2, 1],
    varied: &[0, 1, 2],
    build: calls::rows,
    ..ORDINARY
};

static SORTS: Family = Family { copies: [1, 1], ..ROWS };

/// The images, the channels, the height and the width.
#[rustfmt::skip]
static IMAGES: Family = Family {
    shapes: &[
        &[32, 64, 112, 112], &[64, 256, 56, 56], &[128, 1024, 14, 14], &[256, 2048, 7, 7], &[2, 32, 512, 512],
    ],
    cut: &[0, 1, 2],
    varied: &[0, 2, 3],
    build: calls::images,
    ..ORDINARY
};

/// The extents before, along and after the indexed dimension, and the indices along it.
#[rustfmt::skip]
static INDEXING: Family = Family {
    shapes: &[
        &[1, 50257, 256, 8192], &[1, 1024, 4096, 2048], &[256, 50257, 1, 16], &[1, 65536, 1, 1 << 20],
        &[4096, 1024, 1, 1024],
    ],
    cut: &[0, 2, 3],
    varied: &[0, 1, 2, 3],
    build: calls::indexing,
    ..ORDINARY
};

/// Three extents.
pub(super) static POINTWISE: Family = Family {
    shapes: &[&[1, 2048, 3072], &[16, 256, 784], &[24, 512, 512], &[1, 128, 50257]],
    cut: &[0, 1],
    varied: &[0, 1, 2],
    build: calls::pointwise,
    ..ORDINARY
};

/// That of an operator that is not pointwise, if models call it.
pub(super) fn family(op: &str) -> Option<&'static Family> {
    let is = |names: &str| names.split_whitespace().any(|name| name == op);
    let images = "native_batch_norm native_batch_norm_backward native_group_norm \
        native_group_norm_backward max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d \
        upsample_nearest2d upsample_bilinear2d";
    Some(match op {
        "_int_mm" | "_weight_int8pack_mm" | "_weight_int4pack_mm" | "w4a8_mm" => &QUANTIZED,
        _ if factors(op).is_some() => &PRODUCTS,
        "convolution" => &CONVOLUTIONS,
        "convolution_backward" => &CONVOLUTIONS_BACKWARD,
        "_attention_backward" => &ATTENTION_BACKWARD,
        "_attention" | "scaled_dot_product_attention" => &ATTENTION,
        _ if is("core::sort sort sort.stable argsort argsort.stable topk kthvalue") => &SORTS,
        _ if is(ALONG) || is("core::scan rotary_embedding sum mean max min") => &ROWS,
        _ if is(images) || op.starts_with("_native_batch_norm") => &IMAGES,
        _ if is("core::gather core::scatter embedding embedding_dense_backward") => &INDEXING,
        _ => return None,
    })
}
