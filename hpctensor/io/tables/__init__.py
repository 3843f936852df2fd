"""Tables of events, in CSV or Parquet, as tensors."""
