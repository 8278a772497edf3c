# The classic set-up: ResNet-50 on images resized to 224, at a constant learning rate and without augmentation.
epochs: 100
batch_size: 256
micro_batch_size: 32  # BatchNorm sees this many images from each rank. Raise it to keep a large GPU busy
mixed_precision: bf16  # on a CPU without bf16 units, pass --mixed_precision null
lr: 1.0e-3
schedule: constant
weight_decay: 0.0
label_smoothing: 0.0
image_size: 224
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
crop_padding: 0
flip: false
cutout: 0
model:
  zero_init_residual: false
