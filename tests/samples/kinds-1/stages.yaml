transformer: {width: 8, depth: 1, heads: 1, token_2d: 4, size_2d: [8, 8], words: 6, vocabulary: 64}
decoder: {width: 4, heads: 1}
batch: 2
precision: fp32
tensorboard: {enabled: false}
stages:
- {name: notes, data: notes.jsonl, field: note}
- {name: flat, data: pictures}
