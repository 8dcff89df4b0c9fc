"""The jobs of `batchwire check`, which hold what a trainer would get against what the user's own loader gives."""
