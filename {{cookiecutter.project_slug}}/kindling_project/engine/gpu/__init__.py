"""Makes a step quick on a GPU: compiling, CUDA graphs, memory layout and memory limits."""
