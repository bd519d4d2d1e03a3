"""Files, standard streams and DataFrames."""
