// A compiled program that does not reduce.

KERNEL(ENTRY)(PARAMETERS) {
    READ_RECORD
    const Index start = (BLOCK_INDEX - (u32)record[FIRST_BLOCK]) * (Index)record[SPAN];
    const Index end = LESSER(start + (Index)record[SPAN], (Index)record[PACKS]);
    // An idle thread must not read a uniform input that is also the one element of an output.
    if (start + THREAD >= end) return;

    PROLOGUE
    MOVING(DECLARE_ORIGIN)
    for (Index pack = start + THREAD; pack < end; pack += BLOCK) {
        FIND_PACK
        LOAD_PACKS
        COMPUTE_AND_STORE
    }
}
