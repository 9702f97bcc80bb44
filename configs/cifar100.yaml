# CIFAR-100 with its 20 superclasses: 120 classes. The 32 px images are enlarged for the pretrained model.
data:
  image_size: 128
model:
  name: resnet18.a1_in1k
