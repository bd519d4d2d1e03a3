"""What Avro and Protobuf share: a tree of fields, kernels that follow it, and columns."""
