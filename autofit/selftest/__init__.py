"""autofit's promises, tried on the user's own device. Only the checks' processes import MXNet."""

CHECKS = {
    "meter": "memory is read correctly",
    "gradient": "a split batch has the whole batch's gradient",
    "dropout": "backward sees the masks that forward used",
    "rnn_dropout": "a fused RNN's backward sees the masks that its forward used",
    "batchnorm": "recomputation changes nothing, and running statistics move once",
    "half": "float16 and AMP have float32's gradient, to their rounding",
    "two_cards": "two cards make the update of one",
    "limit": "training stays under memory_limit",
    "micro_batches": "micro-batches are exact and keep the limit",
    "checkpoints": "checkpoints are exact and keep the limit",
    "offloading": "offloaded checkpoints are exact and keep the limit",
    "layer_by_layer": "BatchNorm layer by layer is exact and keeps the limit",
    "pressure": "the plan follows the free memory, and no allocation fails",
    "recovery": "a batch is redone after a failed allocation",
}
