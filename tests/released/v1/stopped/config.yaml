data:
  train: masked
  val: full
  image_size: 32
  min_crop_area: 0.7
  flip: true
  workers: null
  decode: host
  cache_dir: null
  cache_gb: 100.0
model:
  name: test_efficientnet
  pretrained: false
  weights: null
  frozen: 0.8
loss:
  name: cse
  positive_weight: 1.0
  beta: 10.0
  gamma: 0.0
  temperature: -2.0
  weighting: line
  unknown_focus: 2.0
  ignored_per_image: 1.0
  max_prior: 0.5
  rejection_growth: 0.005
exposure:
  backbone: test_efficientnet
  weights: finished
  image_size: 224
  k: 10
  metric: cosine
  centre: true
  recall: 1.0
  search: auto
  actors: 0
  ray_address: null
  actor_gpus: null
  faiss_scratch_mb: 256
  cache_dir: null
engine:
  name: ddp
  zero_stage: 2
  activation_checkpointing: false
  device: auto
  precision: float32
  compile: null
  timeout_seconds: 600.0
train:
  epochs: 10
  batch_size: 16
  micro_batch_size: 128
  learning_rate: 0.003
  head_learning_rate: 0.009
  warmup: 0.15
  weight_decay: 0.01
  seed: 0
  validate_every_epochs: 1
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
run:
  dir: stopped
