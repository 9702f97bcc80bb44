# LVIS v0.5 or v1: 100,000 images and 1,200 classes, many of them small objects with few positives.
data:
  image_size: 320
  min_crop_area: 0.8  # a tight crop would cut off objects that the labels call present
train:
  epochs: 20
