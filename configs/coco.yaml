# COCO detection: 80 classes, fully labelled. `softexposure mask` makes it a partial-label benchmark.
train:
  epochs: 15
