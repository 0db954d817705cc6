// Arithmetic that takes a time in proportion to `steps` and leaves the memory system idle.
extern "C" __global__ void compute(float *sink, int steps) {
  float x = threadIdx.x;
  for (int i = 0; i < steps; i++)
    x = fmaf(x, 0.999f, 1.0f);
  if (x < 0)
    *sink = x;
}
