/* Just enough of CUDA to run a kernel that has no barriers, one thread after another. */
#define __device__
#define __global__
#define __forceinline__ inline

struct Index {
    unsigned x, y;
};
static thread_local Index gridDim, blockIdx, blockDim, threadIdx;

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }

static thread_local unsigned long long stores_by_width[17];

template <typename Unit> static Unit __ldcg(const Unit *address) { return *address; }
template <typename Unit> static void __stcg(Unit *address, Unit value) {
    *address = value;
#ifdef __SANITIZE_ADDRESS__
    stores_by_width[sizeof(Unit)]++;
#endif
}

#include "kernel.cu"

extern "C" unsigned long long *stores() { return stores_by_width; }

extern "C" unsigned argument_bytes(bool is_carried) { return is_carried ? sizeof(Carried) : sizeof(Uploaded); }

extern "C" void launch(unsigned blocks, unsigned width, unsigned rows, bool is_carried, const void *argument) {
    gridDim = {blocks, 1};
    blockDim = {width, rows};
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.y = 0; threadIdx.y < rows; threadIdx.y++)
            for (threadIdx.x = 0; threadIdx.x < width; threadIdx.x++)
                is_carried ? copy_carried(*(const Carried *)argument) : copy_uploaded(*(const Uploaded *)argument);
}
