"""What every section uses: shapes, operands, the race, and results on disk and in tables."""
