"""Delta Lake tables, on a local disk or on S3, as destinations and as history."""
