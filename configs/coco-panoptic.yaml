# COCO panoptic: 133 classes of things and stuff, fully labelled.
data:
  min_crop_area: 0.8  # sky, floor and walls lie at the edges, which a tight crop would cut off
train:
  epochs: 15
