version: v2
modules:
  - path: proto
lint:
  use: [STANDARD, COMMENT_MESSAGE, COMMENT_ENUM, COMMENT_RPC, COMMENT_SERVICE]
breaking:
  use: [FILE]
  ignore: [proto/rolloutd/v1/worker.proto]
