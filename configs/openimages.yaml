# Open Images V4 to V7: millions of images and about 9,600 classes, of which few are verified an image.
train:
  batch_size: 1024
