// Crop, antialiased resize, flip, brightness, normalisation and layout for a batch of images.
// One thread makes one pixel. It includes no header, so NVRTC needs no toolkit beside it.

// The part of an image to show, upright. Steps are in bytes, and negative where it is turned.
struct View {
    long long address, row_step, column_step;
    int height, width, mirror;
    float gain;
};

// The source pixels that one output pixel covers on one axis, under Pillow's bilinear filter.
struct Window {
    int first, stop;
    float middle, slope;

    __device__ Window(int index, int outputs, int inputs) {
        const float shrink = (float)inputs / outputs, reach = fmaxf(shrink, 1.0f);
        middle = (index + 0.5f) * shrink - 0.5f;
        slope = 1.0f / reach;
        first = max(0, (int)ceilf(middle - reach));
        stop = min(inputs, (int)floorf(middle + reach) + 1);
    }

    __device__ float weight(int at) const { return fmaxf(0.0f, 1.0f - fabsf(at - middle) * slope); }
};

// `levels` holds the output's bit pattern for each of 256 values in 3 channels.
template <typename Bits>
__device__ void render(
    const View* views, const Bits* levels, Bits* out, int height, int width, int planar
) {
    const long long area = (long long)height * width;
    const long long tiles = (area + blockDim.x - 1) / blockDim.x;
    const long long image = blockIdx.x / tiles;
    const long long pixel = blockIdx.x % tiles * blockDim.x + threadIdx.x;
    if (pixel >= area) return;

    const View view = views[image];
    const int y = pixel / width, x = pixel % width;
    const Window rows(y, height, view.height);
    const Window columns(view.mirror ? width - 1 - x : x, width, view.width);
    float sums[3] = {0.0f, 0.0f, 0.0f}, total = 0.0f;
    for (int row = rows.first; row < rows.stop; ++row) {
        // Summed a row at a time, since one float cannot count millions of small terms.
        float line[3] = {0.0f, 0.0f, 0.0f}, line_total = 0.0f;
        const unsigned char* start = (const unsigned char*)view.address + row * view.row_step;
        for (int column = columns.first; column < columns.stop; ++column) {
            const unsigned char* source = start + column * view.column_step;
            const float weight = columns.weight(column);
            for (int c = 0; c < 3; ++c) line[c] += weight * source[c];
            line_total += weight;
        }
        const float weight = rows.weight(row);
        for (int c = 0; c < 3; ++c) sums[c] += weight * line[c];
        total += weight * line_total;
    }

    out += image * 3 * area;
    for (int c = 0; c < 3; ++c) {
        const int value = min(255, (int)rintf(rintf(sums[c] / total) * view.gain));
        out[planar ? c * area + pixel : pixel * 3 + c] = levels[value * 3 + c];
    }
}

#define RENDER(NAME, BITS)                                                                    \
    extern "C" __global__ void NAME(                                                          \
        const View* views, const BITS* levels, BITS* out, int height, int width, int planar   \
    ) {                                                                                       \
        render(views, levels, out, height, width, planar);                                    \
    }

RENDER(render_uint8, unsigned char)
RENDER(render_float16, unsigned short)
RENDER(render_float32, unsigned int)
