"""What the kernels of MXNet, MKLDNN and cuDNN take beside their inputs and outputs. Operators' records name these."""
