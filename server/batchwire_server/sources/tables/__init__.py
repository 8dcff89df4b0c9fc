"""Table sources: CSV, JSON, Parquet, Arrow and text files, converted once into a memory-mapped cache."""
