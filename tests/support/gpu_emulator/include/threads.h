// What kernels and the scheduler share.
#pragma once

struct dim3 { unsigned x, y, z; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char emulated_shared[];
extern bool emulated_trapped;
// Lets the block's other threads run: once each, or until all of them have come here.
void emulated_wait(bool for_all);
}
