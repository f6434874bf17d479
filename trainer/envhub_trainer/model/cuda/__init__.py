"""For a GPU: tree attention on torch's flash attention kernels, and an engine that runs the layers around it."""
