"""The names of the features that an image encoder computes."""

EMBEDDING = "embedding"  # the model's output, which a `Problem` holds
PATCH_MEAN = "patch_mean"  # a ViT's patch tokens at the input of its last block, averaged
