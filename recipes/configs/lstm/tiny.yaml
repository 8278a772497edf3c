# A small model on a little generated text: 18 steps, offline, in seconds.
epochs: 3
lr: 1.0
model:
  width: 16
data:
  generated_tokens: 3000
  generated_words: 200
