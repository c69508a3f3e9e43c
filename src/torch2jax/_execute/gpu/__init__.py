"""`cuda_graph=True`: records a call's kernels as a CUDA graph, and replays them for later calls."""
