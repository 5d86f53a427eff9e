// Each block computes one square of one product.

KERNEL(opdock_matmul)(PRODUCT_PARAMETERS) {
    SHARED T lefts[DEPTH][TILE + PADDING];
    SHARED T rights[DEPTH][TILE + PADDING];
    const u32 across = (u32)((columns + TILE - 1) / TILE), down = (u32)((rows + TILE - 1) / TILE);
    const Index batch = BLOCK_INDEX / across / down;
    const Index top = (Index)(BLOCK_INDEX / across % down) * TILE;
    const Index leftmost = (Index)(BLOCK_INDEX % across) * TILE;
    const u32 height = (u32)LESSER((Index)rows - top, TILE);
    const u32 width = (u32)LESSER((Index)columns - leftmost, TILE);

    T sums[OWN][OWN];
    EACH_ROW EACH_COLUMN sums[i][j] = 0;
    for (Index start = 0; start < (Index)inner; start += DEPTH) {
        const u32 depth = (u32)LESSER((Index)inner - start, DEPTH);
        STAGE(lefts, left_stride2 <= left_stride1, height, AT(STORED, left, batch, top + x, start + k))
        STAGE(rights, right_stride1 < right_stride2, width,
              AT(STORED, right, batch, start + k, leftmost + x))
        SYNC();
        MULTIPLY(sums, lefts, 0, height)
        SYNC();
    }
    EACH_ROW EACH_COLUMN if (OWN_ROW < height && OWN_COLUMN < width)
        FINISH(sums[i][j], batch, top + OWN_ROW, leftmost + OWN_COLUMN)
}
